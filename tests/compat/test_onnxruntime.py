"""Each test plays one client against ONNX Runtime and against our module, or checks a refusal."""

import queue

import numpy as np
import onnx
import onnxruntime as theirs
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import make_model, single_node

import tensorkiln
from tensorkiln.compat import onnxruntime as ours
from tensorkiln.compat.onnxruntime.transformers.io_binding_helper import TypeHelper

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def described_model():
    """y = x * w and n = -x. The weight may be fed."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3])
    x.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    w = helper.make_tensor_value_info("w", TensorProto.FLOAT, [3])
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", None]) for name in "yn"]
    nodes = [helper.make_node("Mul", ["x", "w"], ["y"]), helper.make_node("Neg", ["x"], ["n"])]
    graph = helper.make_graph(nodes, "scaling", [x, w], outputs, [numpy_helper.from_array(X[1], "w")], "a graph")
    facts = {"producer_name": "tests", "domain": "org.example", "model_version": 7, "doc_string": "a model"}
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10, **facts)
    helper.set_model_props(model, {"character": "a\n中"})
    return model.SerializeToString()


MODEL = described_model()


def plain(seen):
    if isinstance(seen, np.ndarray):
        return seen.dtype, seen.shape, seen.tolist()
    if isinstance(seen, list | tuple):
        return list(map(plain, seen))
    return (seen.name, seen.type, seen.shape) if type(seen).__name__ == "NodeArg" else seen


def play(client):
    """`client` takes the module, and yields what it sees."""
    assert plain(list(client(ours))) == plain(list(client(theirs)))


def test_frigates_calls(tmp_path):
    picture = np.arange(24, dtype=np.float32).reshape(1, 2, 4, 3).transpose(0, 3, 1, 2)
    (path := tmp_path / "model.onnx").write_bytes(single_node("Neg", picture)[0])

    def client(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        providers = [name for name in ort.get_available_providers() if name == "CPUExecutionProvider"]
        session = ort.InferenceSession(
            path, sess_options=options, providers=providers, provider_options=[{"enable_cpu_mem_arena": False}]
        )
        yield session.get_inputs(), session.run(None, {"input0": picture}), session.get_providers(), ort.get_device()
        yield session._model_path

    play(client)


def test_what_a_model_declares():
    def client(ort):
        session = ort.InferenceSession(MODEL)
        session.get_inputs()[0].shape[0] = 1
        yield session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        metadata = session.get_modelmeta()
        yield [getattr(metadata, name) for name in vars(ours.ModelMetadata())]

    play(client)


def test_types_of_every_kind():
    nodes = [
        helper.make_node("Cast", ["x"], [name], to=getattr(TensorProto, name))
        for name in ("DOUBLE", "FLOAT16", "INT64", "UINT8", "BOOL", "STRING")
    ]
    nodes += [
        helper.make_node("SequenceConstruct", ["x", "x"], ["sequence"]),
        helper.make_node("ZipMap", ["x"], ["maps"], domain="ai.onnx.ml", classlabels_strings=["a", "b", "c"]),
        helper.make_node("ReduceMax", ["x"], ["scalar"], keepdims=0),
    ]
    model = onnx.load_from_string(make_model(nodes, {"x": X}, [node.output[0] for node in nodes]))
    declared = onnx.shape_inference.infer_shapes(model).SerializeToString()

    def client(ort):
        session = ort.InferenceSession(declared)
        yield session.get_outputs(), session.run(None, {"x": X})

    play(client)


def test_ways_to_run():
    def client(ort):
        session, options = ort.InferenceSession(MODEL), ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        yield session.run(["n", "y"], {"x": X}, options), session.run([], {"x": X[:1].tolist()})
        yield session.run(None, {"x": X, "w": X[0]}), session.run(output_names=["y"], input_feed={"x": X})
        value = ort.OrtValue.ortvalue_from_numpy(X)
        yield session.run(None, {"x": value}), [y.numpy() for y in session.run_with_ort_values(["y"], {"x": value})]
        yield value.shape(), value.data_type(), value.element_type(), value.device_name(), value.is_tensor()

    play(client)


def test_running_in_the_background():
    answers, session = queue.Queue(), ours.InferenceSession(MODEL)
    session.run_async(["n"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    assert plain(answers.get(timeout=60)) == plain([[-X], "mine", ""])
    session.run_async(["n"], {}, lambda *answer: answers.put(answer), None)
    assert "'x' is missing" in answers.get(timeout=60)[2]


def test_bindings_read_and_write_the_callers_memory():
    def client(ort):
        session, x, y = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("n")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        for _ in range(2):
            session.run_with_iobinding(binding)
            yield y.copy(), binding.copy_outputs_to_cpu()
            x += 1

    play(client)


@pytest.mark.parametrize(("way", "name"), [("name", "batch"), ("denotation", "data_batch")])
def test_open_dimensions_can_be_fixed(way, name):
    def client(ort):
        options = ort.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{way}")(name, 2)
        session = ort.InferenceSession(MODEL, options)
        yield session.get_inputs(), session.get_outputs(), session.run(None, {"x": X})
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
            session.run(None, {"x": X[:1]})

    play(client)


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    return options


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda ort: ort.InferenceSession("nowhere.onnx"), "nowhere.onnx"),
        (lambda ort: ort.InferenceSession(MODEL[:-40]), "cut short"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {}), "'x' is missing"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X, "z": X}), "no input 'z'"),
        (lambda ort: ort.InferenceSession(MODEL).run(["z"], {"x": X}), "no output 'z'"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X.T}), r"shape \(3, 2\)"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X.astype(float)}), "float64"),
        (lambda ort: ort.InferenceSession(MODEL).run(None, {"x": X}, terminated(ort)), "terminate"),
    ],
)
def test_a_client_catches_its_mistakes_as_before(mistake, cause):
    with pytest.raises(Exception) as expected:
        mistake(theirs)
    kind = getattr(ours.capi.onnxruntime_pybind11_state, expected.type.__name__, expected.type)
    with pytest.raises(kind, match=cause) as raised:
        mistake(ours)
    assert isinstance(raised.value, tensorkiln.Error)


def with_option(name, value):
    options = ours.SessionOptions()
    setattr(options, name, value)
    return ours.InferenceSession(MODEL, options)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: ours.SessionOptions().add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", "1"),
        lambda: ours.SessionOptions().add_session_config_entry("optimization.enable_gelu_approximation", "1"),
        lambda: ours.SessionOptions().add_session_config_entry("session.disable_cpu_ep_fallback", "1"),
        lambda: ours.SessionOptions().add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X[0])),
        lambda: ours.SessionOptions().register_custom_ops_library("operators.so"),
        lambda: ours.RunOptions().add_active_adapter(object()),
        lambda: ours.OrtValue.ortvalue_from_numpy(X, "cuda"),
        lambda: ours.InferenceSession(MODEL, read_config_from_model=True),
        lambda: with_option("optimized_model_filepath", "optimised.onnx"),
    ],
)
def test_settings_that_would_matter_are_refused(setting):
    with pytest.raises(tensorkiln.UnsupportedError):
        setting()


def test_an_absent_provider_is_a_warning_and_a_misspelt_option_an_error():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider") as warned:
        session = ours.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert (session.get_providers(), warned[0].filename) == (["CPUExecutionProvider"], __file__)
    with pytest.raises(AttributeError):
        with_option("intra_op_threads", 1)


def test_a_subclass_with_its_own_names_and_unknown_keywords():
    def client(ort):
        class Session(ort.InferenceSession):
            def __init__(self, model, **keywords):
                super().__init__(model, **keywords)
                self._model = self._inputs = self._output_names = self._options = "the client's"

        session = Session(MODEL, providers=["CPUExecutionProvider"], provider="any", use_io_binding=True)
        yield session.run(None, {"x": X}), session.get_inputs(), session._inputs_meta, session._model_bytes
        yield session._providers, session._provider_options, session._model_meta.custom_metadata_map
        yield "CPUExecutionProvider" in ort.capi._pybind_state.get_available_providers()
        yield isinstance(session, ort.capi.onnxruntime_inference_collection.InferenceSession)

    play(client)


def test_the_type_helper():
    assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
    assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is np.int64
    assert TypeHelper.ort_type_to_onnx_type("tensor(bfloat16)") == TensorProto.BFLOAT16
    with pytest.raises(ValueError, match="not a tensor of numbers"):
        TypeHelper.ort_type_to_numpy_type("seq(tensor(float))")
