//! Rules that join, interleave, transpose and stack parameters, in both directions.

use candle_core::{Device, Tensor};
use recipec_plan::parameters::ParameterSpec;
use recipec_plan::schema::{Graph, Part, Pretrained, StoredWeights, TensorRule, nodes};
use recipec_plan::tensor_map::expand;
use recipec_plan::{lower, schema};
use recipec_weights::tensor_file::{Entry, Piece};
use recipec_weights::{Reader, lay_out, tensor_file};

use crate::support::Scratch;

/// Layers 0 and 2 have the projections `a` and `b`, and layer 1 has three experts.
fn specs() -> Vec<ParameterSpec> {
    let mut mlp = schema::Mlp::new(schema::MlpKind::Gated, 6, schema::Activation::Silu);
    mlp.experts = Some(schema::Experts::new(3, 1));
    let mut graph = Graph::default();
    let biased = |outputs| schema::Linear::new(outputs).with_bias(true);
    graph.push_layer("dense", || {
        nodes(|x| x.linear("a", biased(6)).join(1, &[x.linear("b", biased(2))]))
    });
    graph.push_layer("routed", || nodes(|x| x.mlp("mlp", &mlp, 8)));
    let decoder = schema::Decoder::new(
        4,
        schema::Positions::rope(10.0),
        schema::Blocks::of_graph(3, 8, graph),
    );
    lower(&schema::Model::new(decoder)).parameters
}

fn rule(
    name: &str,
    parameters: &[&str],
    transposed: bool,
    interleaved: Option<usize>,
) -> TensorRule {
    let mut rule = TensorRule::new(
        name,
        parameters.iter().map(|own| format!("decoder.blocks.{{n}}.{own}")).collect(),
    );
    (rule.transposed, rule.interleaved) = (transposed, interleaved);
    rule
}

#[test]
fn a_stored_tensor_is_what_pytorch_would_make_and_reads_back() {
    let (scratch, specs) = (Scratch::new(), specs());
    let value = |name: &str| {
        let spec = specs.iter().find(|spec| spec.name == format!("decoder.blocks.{name}")).unwrap();
        let start = 100.0 * specs.iter().position(|other| other.name == spec.name).unwrap() as f32;
        Tensor::arange(start, start + spec.elements() as f32, &Device::Cpu)
            .unwrap()
            .reshape(&*spec.shape)
            .unwrap()
    };
    let numbers = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    let own_numbers = |spec: &ParameterSpec| numbers(&value(&spec.name["decoder.blocks.".len()..]));
    let by_head = |layer: usize, ending: &str| {
        let [a, b] = ["a", "b"]
            .map(|name| value(&format!("{layer}.{name}.{ending}")).reshape((2, ())).unwrap());
        let joined = Tensor::cat(&[a, b], 1).unwrap();
        if ending == "bias" { joined.flatten_all() } else { joined.reshape((8, 8)) }.unwrap()
    };
    let of_expert =
        |expert: usize, name: &str| value(&format!("1.mlp.experts.{expert}.{name}.weight"));
    let alternating = [0, 1, 2].map(|expert| {
        let pairs =
            Tensor::stack(&[of_expert(expert, "gate"), of_expert(expert, "up")], 1).unwrap();
        pairs.reshape((12, 8)).unwrap().t().unwrap()
    });
    let mut expected = Vec::new();
    for layer in [0, 2] {
        expected.extend(
            ["weight", "bias"]
                .map(|ending| (format!("h.{layer}.ab.{ending}"), by_head(layer, ending))),
        );
    }
    expected.push(("h.1.gate_up".to_owned(), Tensor::stack(&alternating, 0).unwrap()));
    expected.extend(
        [0, 1, 2].map(|expert| (format!("h.1.down.{expert}.weight"), of_expert(expert, "down"))),
    );

    let mut stored = StoredWeights::default();
    stored.files = vec!["model.safetensors".to_owned()];
    stored.tensors = vec![
        rule("h.{n}.ab", &["a", "b"], false, Some(2)),
        rule(
            "h.{n}.gate_up",
            &["mlp.experts.{e}.gate.weight", "mlp.experts.{e}.up.weight"],
            true,
            Some(6),
        ),
        rule("h.{n}.down.{e}", &["mlp.experts.{e}.down"], false, None),
    ];
    let mappings = expand(&stored.tensors, &specs);
    let laid_out = mappings.iter().map(|mapping| {
        let numbers = lay_out(mapping, |spec| Ok(own_numbers(spec))).unwrap();
        (mapping.name.clone(), mapping.shape(|spec| spec.shape[0]), numbers)
    });
    let described = expected
        .iter()
        .map(|(name, tensor)| (name.clone(), tensor.dims().to_vec(), numbers(tensor)));
    assert_eq!(Vec::from_iter(laid_out), Vec::from_iter(described));

    let shapes = Vec::from_iter(
        expected
            .iter()
            .map(|(name, tensor)| Entry::of_numbers(name.clone(), tensor.dims().to_vec())),
    );
    let tensors = expected.iter().map(|(_, tensor)| Ok(Piece::Numbers(numbers(tensor))));
    tensor_file::write(&scratch.path("model.safetensors"), &shapes, tensors, &[]).unwrap();
    let pretrained = Pretrained::new("model", vec![Part::Decoder], None);
    let reader =
        Reader::open(&specs, (&pretrained, &stored), &scratch.path(""), recipec_train::open_pickle)
            .unwrap();
    for spec in mappings.iter().flat_map(|mapping| &mapping.parameters) {
        assert_eq!(reader.load(spec).unwrap(), own_numbers(spec), "{}", spec.name);
    }
}
