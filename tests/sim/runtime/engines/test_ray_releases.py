"""Ray's private names are in one module, and a release in which they have moved gets no embedded instance."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import tpusim
import tpusim.devices.actors
from tpusim.runtime.engines import ray_private


def private_names(source):
    """Imported from Ray, spelled in a string, or reached as an attribute or keyword of anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                paths = [each.name for each in names if each.name.startswith("ray.")]
            case ast.ImportFrom(module=str(module), names=names) if module.partition(".")[0] == "ray":
                paths = [f"{module}.{each.name}" for each in names]
            case ast.Constant(value=str(text)) if text.startswith(("ray.", "ray:")):
                paths = [text.replace(":", ".")]
            case ast.Attribute(value=ast.Name(id="self")):
                continue
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                paths = [name]
            case _:
                continue
        yield from (path for path in paths if any(part[:1] == "_" and part[-2:] != "__" for part in path.split(".")))


def test_one_module_has_all_the_private_names():
    folders = [Path(module.__file__).parent for module in (ray_private, tpusim.devices.actors)]
    of_python = {"_exit", "_run_exitfuncs", "_replace", "_make", "_fields"}
    found = {
        path.name: names
        for folder in folders
        for path in folder.glob("*.py")
        if (names := set(private_names(path.read_text())) - of_python)
    }
    assert found.pop("ray_private.py") >= {"ray._private.services", "_temp_dir"}
    assert found == {}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("del ray._private.node.Node.start_monitor", "it has no ray._private.node:Node.start_monitor"),
        ("del ray._raylet.AuthenticationTokenLoader", "it has no ray._raylet:AuthenticationTokenLoader"),
        ("ray._raylet.get_authentication_mode = lambda: None", "it would not ask for a token"),
        ("ray.util.get_node_ip_address = lambda: '192.0.2.1'", "it would not stay on loopback"),
        (
            "ray._private.node.Node.start_head_processes = "
            "lambda node: ray._private.services.start_ray_process(['true'], 'telemetry', False)",
            "it starts a daemon, telemetry,",
        ),
        (
            "start = ray._private.services.start_ray_process; "
            "ray._private.services.start_ray_process = lambda words, *rest, **more: "
            "start([word.replace('default_worker.py', 'moved.py') for word in words], *rest, **more)",
            "its processes fail as they start",
        ),
    ],
    ids=["a method", "a class", "the token", "the address", "a new daemon", "the workers"],
)
def test_a_release_that_has_changed_is_refused(change, reason):
    source = f"import ray, tpusim.cli; {change}; exit(tpusim.cli.main(['run', 'collectives', '--engine', 'ray']))"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 2, done.stderr
    assert done.stderr.startswith("tpusim: Cannot start a private instance of Ray"), done.stderr
    assert reason in done.stderr
