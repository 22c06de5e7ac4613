"""A headless Firefox that opens local pages, and notes what they do wrong."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from selenium import webdriver  # type: ignore[import-not-found]

DESKTOP = (1280, 800)
# It runs before each page, and outside that page's policy.
WATCHER = """() => {
  window.faults = [];
  addEventListener("securitypolicyviolation", (event) =>
    faults.push(`violation of ${event.effectiveDirective} by ${event.blockedURI}`), true);
  addEventListener("error", (event) =>
    faults.push(`error: ${event.message ?? `${event.target.localName} did not load`}`), true);
}"""
# Firefox neither times local files nor reports them as violations, so links are listed too.
FAULTS = """
  const fetched = performance.getEntriesByType("resource").map(({ name }) => `fetched ${name}`);
  const linked = [...document.querySelectorAll("[src]:not([src^='data:']), link")]
    .map((element) => `link to ${element.src ?? element.href}`);
  setTimeout(() => arguments[0]([...faults, ...fetched, ...linked]), 50);
"""


class Absent(Exception):
    """This machine does not have the browser."""


class Browser:
    def __init__(self, driver: Any) -> None:
        self.driver = driver
        driver.script.pin(WATCHER)

    def open(self, page: Path, size: tuple[int, int] = DESKTOP) -> None:
        self.driver.get(page.as_uri())
        self.resize(size)

    def resize(self, size: tuple[int, int]) -> None:
        """The window itself cannot be as narrow as a phone."""
        viewport = {"width": size[0], "height": size[1]}
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport)

    def value(self, expression: str) -> Any:
        """In it, `all(selector)` lists elements."""
        prelude = "const all = (selector) => [...document.querySelectorAll(selector)];"
        return self.driver.execute_script(f"{prelude} return ({expression});")

    def point_at(self, element: Any) -> None:
        self.driver.execute_script("arguments[0].scrollIntoView({ block: 'center' })", element)
        webdriver.ActionChains(self.driver, duration=0).move_to_element(element).perform()

    def faults(self) -> list[str]:
        """The open page's script errors, policy violations and requests."""
        return list(self.driver.execute_async_script(FAULTS))

    def screenshot(self) -> bytes:
        return bytes(self.driver.get_screenshot_as_png())


@contextmanager
def firefox() -> Iterator[Browser]:
    # Given both paths, Selenium downloads nothing.
    program, driver = shutil.which("firefox"), shutil.which("geckodriver")
    if not program or not driver:
        raise Absent("firefox and geckodriver are not both on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.enable_bidi = True
    options.add_argument("-headless")
    # Keeps Firefox from its own services.
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    environment = dict(os.environ)
    # conda-forge's Firefox does not look for GTK in its own environment.
    if ((prefix := Path(program).parents[1]) / "conda-meta").is_dir():
        environment["LD_LIBRARY_PATH"] = str(prefix / "lib")
    service = webdriver.FirefoxService(driver, env=environment)
    with webdriver.Firefox(options, service) as started:
        yield Browser(started)
