"""Modules as people save them, and damaged ones."""

import random

import numpy as np
import pytest

import tpusim
from support.mutations import damage_bytes, damage_text
from tpusim.tf import extra

T = "tensor<3xf32>"
X = np.float32([0.5, -1, 2])
MODULE = f"""// A comment, with é and an open ( bracket.
func.func @main(%x: {T} loc("x")) -> {T} {{
  %r:2 = tf_device.replicate([%x, %x] as %row: {T}) {{n = 2 : i32}} {{
    %c = "tf_device.cluster"() ({{
      %more = "tf.Const"() {{value = dense<true> : tensor<i1>}} : () -> tensor<i1>
      %0 = "tf.IfRegion"(%more) ({{
        %1 = "tf.Sin"(%row) {{_note = "loc(\\22"}} : ({T}) -> {T} loc(fused["Sin:",
          "layer/sine"("model.py":70:1)])
        "tf.Yield"(%1) : ({T}) -> ()
      }}, {{
        "tf.Yield"(%row) : ({T}) -> ()
      }}) {{is_stateless = true}} : (tensor<i1>) -> {T}
      tf_device.return %0 : {T}
    }}) {{num_cores_per_replica = 1}} : () -> {T}
    tf_device.return %c : {T}
  }}
  return %r#1 : {T}
}}
"""


@pytest.fixture
def run(tmp_path):
    pytest.importorskip("tensorflow")

    def run(data, inputs=None, name="module.mlir"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tpusim.run(tmp_path / name, inputs={"arg0": X} if inputs is None else inputs, executor="numpy")

    return run


def test_line_ends_and_encodings_change_nothing(run):
    plain, windows = run(MODULE), MODULE.replace("\n", "\r\n")
    np.testing.assert_allclose(plain.outputs["out0"], np.sin(X), rtol=1e-6)
    for data in (windows.encode("utf-8-sig"), windows.encode("utf-16"), MODULE.replace("\n", "\r")):
        assert run(data, name="MODULE.MLIR").digest == plain.digest


def test_the_temporary_folder_may_have_any_name(run, tmp_path, monkeypatch):
    (folder := tmp_path / "a b, {c} 'd'").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert run(MODULE).ok
    assert not list(folder.iterdir())


def test_an_op_with_a_location_keeps_its_name_and_its_line(run):
    report = run(MODULE.replace("tf.Sin", "tf.DebugIdentity"))
    assert report.status == "compile_error"
    assert "DebugIdentity 'layer/sine' at " in report.findings[0].message
    assert "module.mlir:7" in report.findings[0].message


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "module.mlir: The file is empty"),
        ("// Nothing.", "has no function @main"),
        ("module {}\n// -----\nmodule {}", "module.mlir:3: .* second of 2 modules"),
        (b"ML\xefR\x00", "is MLIR bytecode"),
        (b"\n\n\x80\x12", "module.mlir:3: The file is not UTF-8"),
        (MODULE[: MODULE.index('"tf.Yield"(%row)') + 12], r"module.mlir:11: .* may be cut off"),
        (MODULE.replace("(%1)", "(%7)"), "module.mlir:9: TensorFlow refuses the module: use of undeclared"),
        (MODULE.replace("tf.Sin", "tf.Sine"), r"module.mlir:7: tf.Sine is no op .* Did you mean"),
        (MODULE.replace('"tf.Sin"', '"stablehlo.sine"'), "module.mlir:7: stablehlo.sine is not among"),
        (MODULE.replace("dense<true>", "dense_resource<__elided__>"), "module.mlir:5: .* its values in full"),
        (MODULE.replace("replica = 1", 'replica = "1"'), "module.mlir:4: .* not of the kind int"),
        (
            MODULE.replace("n = 2", "n = 100000").replace(f"([%x, %x] as %row: {T})", "").replace("%row", "%x"),
            "module.mlir:3: .* more replicas than the limit",
        ),
        ("\n" + "module {" * 100_000, "module.mlir:2: Brackets nest deeper"),
        ("func.func @main() {\nfunc.call @main() : () -> ()\nreturn\n}", "module.mlir:2: .* Recursive"),
        ("func.func @main() {\nreturn\n^other:\nreturn\n}", "module.mlir:1: func.func has a region of several blocks"),
        ('\n"' + '\\"' * 100_000, "module.mlir:2: TensorFlow refuses"),
        ("// tf_device.replicate\n" * 50_000, "has no function @main"),
        ("func.func @main(%x: index) {\nreturn\n}", "module.mlir:1: .* index, which is no tensor"),
    ],
    ids=range(18),
)
def test_a_bad_module_is_named_with_its_line(run, data, message):
    with pytest.raises(tpusim.InputError, match=message):
        run(data)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"No value was given for 'arg0' \(float32\[3\]\)"),
        ({"arg0": X, "arg1": X}, "@main has 1 argument, named from arg0, and none is 'arg1'"),
        ({"arg0": X[:2]}, r"'arg0' has the shape \[2\], but the program takes \[3\]"),
    ],
)
def test_inputs_that_do_not_fit(run, inputs, message):
    with pytest.raises(tpusim.InputError, match=message):
        run(MODULE, inputs)


def test_damage_gives_a_report_or_an_input_error(run):
    draw, outcomes = random.Random(0), set()
    for index in range(80):
        try:
            outcomes.add(run(damage_bytes(MODULE.encode(), draw) if index % 2 else damaged_word(draw)).status)
        except tpusim.InputError:
            outcomes.add("refused")
    assert outcomes >= {"ok", "refused"}


def damaged_word(draw):
    return damage_text(f"{MODULE}// DT_FLOAT", draw)


def test_without_tensorflow_the_remedy_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(extra, "is_available", lambda: False)
    (tmp_path / "module.mlir").write_bytes(MODULE.encode())
    with pytest.raises(tpusim.InputError, match="install the `tensorflow` extra"):
        tpusim.run(tmp_path / "module.mlir")
