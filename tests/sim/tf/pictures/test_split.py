import re
from xml.etree import ElementTree

import tpusim
from support.graphs import Builder
from support.programs import KEY, replicated, round_trip, save, script, split_by_hand

SVG = "{http://www.w3.org/2000/svg}"


class Picture:
    def __init__(self, path):
        root = ElementTree.parse(path).getroot()
        self.clusters = root.findall(f"{SVG}g")
        self.texts = ["".join(each.itertext()) for each in root.iter(f"{SVG}text")]
        boxes = [box for cluster in self.clusters for box in cluster.findall(f"{SVG}g")]
        middle = int(root.get("width")) / 2
        self.host, self.core = (
            [box[0].text for box in boxes if (int(box[1].get("x")) < middle) == is_left] for is_left in (True, False)
        )
        self.arrows = []
        for cluster in self.clusters:
            for index, each in enumerate(cluster):
                if "arrow" in each.get("class", ""):
                    x1, y1, x2, y2 = map(int, re.findall(r"\d+", each.get("d")))
                    name, types = (next(cluster[index + step].itertext()) for step in (1, 2))
                    self.arrows.append((name, types, "to core" if x2 > x1 else "to host", y2 - y1))


def picture(g, folder):
    tpusim.compile(save(g, folder), dump=folder / "dump")
    return Picture(folder / "dump" / "split.svg")


def test_each_lane_has_its_ops_in_order_with_an_arrow_for_each_channel(tmp_path):
    found = picture(round_trip(replicas=4), tmp_path)
    assert found.core == ["launch", "Square", "XlaHostCompute", "XlaHostCompute", "Exp, CrossReplicaSum", "finish"]
    assert found.host == ["Unpack", "launch", "_XlaRecvAtHost", "Sin", "_XlaSendFromHost", "finish", "Pack"]
    (channel,) = tpusim.compile(tmp_path / "graph.pb").channels
    assert found.arrows == [
        ("arguments", "float32", "to core", 0),
        (channel.key, "float32", "to host", 0),
        (channel.key, "float32[3]", "to core", 0),
        ("results", "float32", "to host", 0),
    ]
    assert "cores 0-3: 4 replicas" in found.texts


def test_a_loop_is_mirrored_on_the_host(tmp_path):
    g = replicated(lambda g, x: g.repeat(3, lambda f, y: [f.Exp(f.Sin(y, host="0"))], x)[0])
    found = picture(g, tmp_path)
    assert [(types, way, slope) for _, types, way, slope in found.arrows[1:-1]] == [
        ("bool", "to host", 0),
        ("float32", "to host", 0),
        ("float32[3]", "to core", 0),
    ]
    assert "inside While" in found.texts
    assert found.host.count("Sin") == 1


def test_a_key_with_one_end_is_marked_and_stays_text(tmp_path):
    key = "<b>&\x01"
    found = picture(split_by_hand(lambda g, receive, send: [send(receive(key))]), tmp_path)
    assert sorted(arrow[:2] for arrow in found.arrows if "no end" in arrow[1]) == [
        ("<b>&\ufffd", "float32: no end on the core"),
        (KEY, "float32: no end on the host"),
    ]


def test_clusters_keep_their_own_host_ops(tmp_path):
    g = Builder()
    (first,) = g.replicate(lambda x: g.Exp(g.Sin(g.Abs(x), host="0")), [g.placeholder("x", 3)], cluster="a")
    g.replicate(lambda x: g.Exp(g.Cos(g.Abs(x), host="0")), [first], cluster="b")
    found = picture(g, tmp_path)
    assert len(found.clusters) == 2
    assert [op for op in found.host if op in ("Sin", "Cos")] == ["Sin", "Cos"]


def test_automatic_clusters_are_drawn_without_their_fallbacks(tmp_path):
    g = Builder()
    first = g.Sin(g.Exp(g.Tanh(g.Square(g.placeholder("x", 3)))))
    g.Cos(g.Abs(g.Neg(g.Relu(g.StringToNumber(g.AsString(first))))), name="y")
    assert tpusim.compile(save(g, tmp_path), auto_cluster=True, dump=tmp_path / "dump").ok
    found = Picture(tmp_path / "dump" / "split.svg")
    assert found.core[1::3] == ["Square, Tanh, Exp, Sin", "Relu, Neg, Abs, Cos"]
    between = "AsString, StringToNumber"
    assert found.host == ["launch", "finish", between, between, "launch", "finish"]


def test_a_script_gets_a_picture_for_each_graph_with_a_cluster(tmp_path):
    body = """
        with tpusim.Simulator() as sim:
            weights = tpusim.Variable(1.0)
            for function in (np.sin, np.cos):
                tpusim.replicate(sim, replicas=1)(lambda x: function(x) * weights)(np.ones((1, 2)))
    """
    assert tpusim.compile(script(tmp_path, body), dump=tmp_path / "dump").ok
    first, second = sorted((tmp_path / "dump").glob("*.svg"))
    assert (first.name, second.name) == ("split.svg", "split_2.svg")
    assert "Cos" in Picture(second).core[1]
