// Shows the value of each curve nearest to the pointer.
for (const figure of document.querySelectorAll("figure")) {
  const [chart, output] = ["svg", "output"].map((name) => figure.querySelector(name));
  const read = (curve, x) => {
    const points = Array.from(curve.querySelector("polyline").points);
    const distances = points.map((point) => Math.abs(point.x - x));
    const nearest = distances.indexOf(Math.min(...distances));
    const cursor = curve.querySelector(".cursor");
    cursor.setAttribute("cx", points[nearest].x);
    cursor.setAttribute("cy", points[nearest].y);
    const [line, key] = [document.createElement("span"), document.createElement("span")];
    key.className = `key ${curve.classList}`;
    line.append(key, curve.dataset.readings.split(";")[nearest]);
    return line;
  };
  chart.addEventListener("pointermove", ({ clientX, clientY }) => {
    const { x } = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
    output.replaceChildren(...Array.from(chart.querySelectorAll("g"), (curve) => read(curve, x)));
  });
  chart.addEventListener("pointerleave", () => output.replaceChildren());
}
