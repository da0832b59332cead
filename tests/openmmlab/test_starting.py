"""Installing: in a script, from the command line, in its workers and under torchrun."""

import socket
import sys
from importlib.util import find_spec
from types import ModuleType

import pytest

from roikernels.torch.mmcv import __main__ as command
from roikernels.torch.mmcv import install
from tests.operators.processes import run_python

ON_NUMPY = {"ROIKERNELS_CPU_BACKEND": "numpy"}
OVERLAP = "bbox_overlaps(torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[0.0, 0, 4, 4]])).item()"


@pytest.fixture
def script(tmp_path):
    if not find_spec("mmcv"):
        pytest.skip("needs mmcv-lite")

    def write(text):
        (tmp_path / "train.py").write_text(text)
        return str(tmp_path / "train.py")

    return write


def test_a_compiled_extension_that_is_imported_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmcv._ext", ModuleType("mmcv._ext"))
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match=r"already imported.*call install\(\) before"):
        install()
    assert sys.meta_path == finders


def test_without_mmcv(monkeypatch):
    monkeypatch.delitem(sys.modules, "mmcv", raising=False)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ModuleNotFoundError, match="pip install mmcv-lite"):
        install()


@pytest.mark.slow
def test_installing_again_changes_nothing(ops):
    finders, extension = list(sys.meta_path), sys.modules["mmcv._ext"]
    install()
    assert (sys.meta_path, sys.modules["mmcv._ext"]) == (finders, extension)


@pytest.mark.parametrize("arguments", [[], ["no_such_script.py"]])
def test_the_command_needs_a_script(monkeypatch, arguments):
    monkeypatch.setattr(sys, "argv", ["mmcv", *arguments])
    with pytest.raises(SystemExit, match=rf"(?s)usage: .* must be a file.*{''.join(arguments)}"):
        command.main()


def test_the_command_gives_a_script_its_arguments_and_neighbours(monkeypatch, tmp_path, capsys):
    (tmp_path / "train.py").write_text("import sys; print(__name__, sys.path[0], *sys.argv)")
    path = str(tmp_path / "train.py")
    monkeypatch.setattr(command, "install", lambda: print("installed"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["mmcv", "--local-rank=1", path, "config.py", "--help"])
    command.main()
    want = ["installed", "__main__", str(tmp_path), path, "--local-rank=1", "config.py", "--help"]
    assert capsys.readouterr().out.split() == want


@pytest.mark.slow
def test_a_child_inherits_what_the_main_block_installed(script):
    path = script(f"""
import multiprocessing, os, sys

def work():
    import torch
    from mmcv.ops import bbox_overlaps
    print({OVERLAP})

if __name__ == "__main__":
    sys.path.append(os.getcwd())
    os.chdir(os.path.dirname(__file__))
    import roikernels.torch.mmcv
    roikernels.torch.mmcv.install()
    assert "mmcv" not in sys.modules
    multiprocessing.get_context("spawn").Process(target=work).start()
""")
    assert run_python(path, seconds=200, **ON_NUMPY).strip() == "0.5"


@pytest.mark.slow
def test_the_command_under_torchrun_with_a_spawned_worker(script):
    path = script(f"""
import os, torch
from mmcv.ops import bbox_overlaps

def collate(items):
    return {OVERLAP}

if __name__ == "__main__":
    options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=collate)
    print(os.environ["RANK"], collate([]), *torch.utils.data.DataLoader([0], **options))
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    arguments = "-m", "torch.distributed.run", *where, "-m", "roikernels.torch.mmcv", path
    assert run_python(*arguments, seconds=200, **ON_NUMPY).split() == ["0", "0.5", "0.5"]
