import struct

import numpy as np
import pytest

import tpusim
from support.clustering import X, saved
from support.graphs import Builder
from tpusim.channels.faults import RuntimeFault
from tpusim.frontends.scenario.link import link_to
from tpusim.tf.kernels.tensorboard.records import record
from tpusim.tf.kernels.tensorboard.values import messages


def evaluated(g, ref):
    with tpusim.Simulator() as simulator:
        return link_to(simulator).run(g.graph(), {}, [ref])[0].item()


def write_events(folder, **options):
    """Two steps that each write a scalar, a tensor, a histogram and a ready-made summary."""
    g = Builder()
    writer, x, step = g.SummaryWriter(shared_name=b"log"), g.placeholder("x", 2, 2), g.const(7, np.int64)
    g.CreateSummaryFileWriter(
        writer, g.const(bytes(folder / "logs")), g.const(10), g.const(10), g.const(b".v2"), name="open"
    )
    last = g.WriteScalarSummary(writer, step, g.const(b"loss"), g.const(0.0))
    last = g.WriteSummary(writer, step, x, g.const(b"x"), g.const(b"\n\t\n\x07scalars"), after=[last])
    last = g.WriteHistogramSummary(writer, step, g.const(b"spread"), x, after=[last])
    last = g.WriteRawProtoSummary(writer, step, g.ScalarSummary(g.const(b"raw"), g.const(3)), after=[last])
    g.FlushSummaryWriter(writer, name="write", after=[last])
    g.CloseSummaryWriter(writer, name="close", after=["write"])
    return tpusim.run(
        saved(g.graph(), folder), inputs={"x": X}, steps=2, **{"init": "open", "target": "write", **options}
    )


def test_a_record_has_the_standard_checksum():
    crc = 0xE3069283  # The check value of CRC-32C.
    assert record(b"123456789")[-4:] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def test_scalars_merge_in_order():
    g = Builder()
    pair = g.ScalarSummary(g.const([b"a", b"b"], object), g.const([1, 0], np.int64))
    merged = g.MergeSummary([pair, g.HistogramSummary(g.const(b"h"), g.const(X))])
    a, b, h = messages().Summary.FromString(evaluated(g, merged)).value
    assert (a.tag, a.simple_value, b.WhichOneof("value")) == ("a", 1, "simple_value")
    assert (h.histo.min, h.histo.max, h.histo.sum, sum(h.histo.bucket)) == (-1, 2, 1.75, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g: g.ScalarSummary(g.const(b"a"), g.const([1, 2])), "its tags have shape"),
        (lambda g: g.HistogramSummary(g.const(b"a"), g.const([np.nan])), "NaN"),
        (lambda g: g.MergeSummary([g.ScalarSummary(g.const(b"a"), g.const(1))] * 2), "have the tag 'a'"),
        (lambda g: g.MergeSummary([g.const(b"\xff")]), "not a serialized Summary"),
    ],
)
def test_unsuitable_inputs_are_faults(make, message):
    g = Builder()
    with pytest.raises(RuntimeFault, match=message):
        evaluated(g, make(g))


def test_each_run_writes_a_new_file_with_the_same_bytes(tmp_path):
    assert all(write_events(tmp_path).ok for _ in range(2))
    first, second = (path.read_bytes() for path in (tmp_path / "logs").glob("events.out.tfevents.*.v2"))
    assert (first, first.count(b"spread")) == (second, 2)


@pytest.mark.parametrize("options", [{"init": ()}, {"target": "close"}])
def test_a_writer_must_be_open(options, tmp_path):
    assert "the writer 'log' is not open" in str(write_events(tmp_path, **options))


def test_a_folder_that_cannot_be_made_is_a_fault(tmp_path):
    (tmp_path / "logs").touch()
    assert "cannot write" in str(write_events(tmp_path))


def test_tensorflow_reads_the_events(tmp_path):
    tf = pytest.importorskip("tensorflow")
    write_events(tmp_path)
    head, *events = tf.compat.v1.train.summary_iterator(str(next((tmp_path / "logs").iterdir())))
    assert (head.file_version, [event.step for event in events]) == ("brain.Event:2", [7] * 8)
    loss, x, spread, raw = (event.summary.value[0] for event in events[4:])
    assert (loss.tag, loss.HasField("simple_value"), spread.histo.num, raw.simple_value) == ("loss", True, 4, 3)
    assert x.metadata.plugin_data.plugin_name == "scalars"
    np.testing.assert_array_equal(tf.make_ndarray(x.tensor), X)


@pytest.mark.parametrize("values", [[], [0.0], [1e-13, -1e30, 1e30, 1e-12], np.random.default_rng(0).normal(size=500)])
def test_summaries_have_tensorflows_bytes(values):
    tf = pytest.importorskip("tensorflow")
    g, values = Builder(), np.array(values, np.float32)
    tags = np.array([b"%d" % index for index in range(len(values))], object)
    ours = g.MergeSummary(
        [g.HistogramSummary(g.const(b"h"), g.const(values)), g.ScalarSummary(g.const(tags, object), g.const(values))]
    )
    parts = tf.raw_ops.HistogramSummary(tag="h", values=values), tf.raw_ops.ScalarSummary(tags=tags, values=values)
    assert evaluated(g, ours) == tf.raw_ops.MergeSummary(inputs=parts).numpy()


def test_tensorboard_opens_the_folder(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_events(tmp_path)
    events = accumulator.EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("raw")] == [(7, 3)] * 2
    assert [each.histogram_value.sum for each in events.Histograms("spread")] == [X.sum()]
    assert list(events.PluginTagToContent("scalars")) == ["x"]
