import numpy as np
import pytest

import tpusim
from tpusim.cli import main

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tf = pytest.importorskip("tensorflow")
    model = tf.Module()
    model.weights, model.calls = tf.Variable(X.T), tf.Variable(0)
    model.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], ["cat", "dog"]), "?")
    signature = [tf.TensorSpec((None, 3), name="x")]

    @tf.function(input_signature=signature)
    def on_tpu(x):
        (scores,) = tf.compat.v1.tpu.rewrite(lambda x: x @ model.weights, [x])
        name = model.names.lookup(tf.argmax(scores, 1, tf.int32))
        return {"scores": scores, "name": name, "calls": model.calls.assign_add(1)}

    @tf.function(input_signature=signature)
    def compiled(x):
        return {"y": tf.function(tf.tanh, jit_compile=True)(x) + 1}

    @tf.function(input_signature=signature)
    def served(x):
        target = on_tpu.get_concrete_function()
        outputs = tf.raw_ops.TPUPartitionedCall(
            args=[x, *target.captured_inputs],
            device_ordinal=tf.raw_ops.TPUOrdinalSelector(),
            Tout=[each.dtype for each in target.outputs],
            f=target,
        )
        return {"scores": outputs[2]}

    path = tmp_path_factory.mktemp("model")
    tf.saved_model.save(model, path, {"serving_default": on_tpu, "compiled": compiled, "served": served})
    return path


def test_the_default_signature_runs_with_its_variables_and_tables(folder):
    report = tpusim.run(folder, inputs={"x": X}, steps=3)
    assert report.outputs["scores"].tolist() == (X @ X.T).tolist()
    assert report.outputs["name"].tolist() == [b"dog", b"dog"]
    assert (report.outputs["calls"], report.launches, report.compilations) == (3, 3, 1)
    assert "MatMul" in report.placement["core"]
    assert "LookupTableFindV2" in report.placement["host"]


def test_a_model_exported_for_serving_on_a_tpu(folder):
    report = tpusim.run(folder, signature="served", inputs={"x": X})
    assert report.outputs["scores"].tolist() == (X @ X.T).tolist()


def test_the_command_line_picks_a_signature(folder, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", x=X)
    files = ["--inputs", str(tmp_path / "in.npz"), "--outputs", str(tmp_path / "out.npz")]
    assert main(["run", str(folder), "--signature", "compiled", *files]) == 0
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], np.tanh(X) + 1, rtol=1e-6)
    assert "1 compilation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": "compile"}, "Did you mean compiled"),
        ({}, r"No value was given for 'x' \(float32\[\?,3\]\)"),
        ({"inputs": {"z": X}}, "no input 'z'. It takes: x"),
        ({"inputs": {"x": X.T}}, r"takes \[\?,3\]"),
        ({"fetch": "y"}, "does not apply to a SavedModel"),
    ],
)
def test_bad_requests(folder, options, message):
    with pytest.raises(tpusim.InputError, match=message):
        tpusim.run(folder, **options)


def test_a_damaged_model(folder, tmp_path):
    (tmp_path / "saved_model.pb").write_bytes((folder / "saved_model.pb").read_bytes()[:-99])
    with pytest.raises(tpusim.InputError, match="cannot load the SavedModel"):
        tpusim.run(tmp_path)


def test_another_folder_and_a_missing_extra(tmp_path, monkeypatch):
    with pytest.raises(tpusim.InputError, match="not a SavedModel"):
        tpusim.run(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    monkeypatch.setattr("tpusim.tf.extra.is_available", lambda: False)
    with pytest.raises(tpusim.InputError, match=r"tpusim\[tensorflow\]"):
        tpusim.run(tmp_path)
