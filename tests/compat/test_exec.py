"""`tensorkiln exec`. Most tests start their program as the command does, without the second that it takes to load."""

import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import numpy as np
import pytest
from support.onnx_models import single_node
from support.processes import status

from tensorkiln.compat._startup.sitecustomize import children

COMMAND = [sys.executable, "-m", "tensorkiln", "exec"]
WHOSE = "import importlib.util as u; print(type(u.find_spec('onnxruntime').loader).__name__, flush=True)"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's processes")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, mode=0o644):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    path.chmod(mode)
    return path


def finish(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)


def under(text, python=sys.executable):
    script = write("program.py", text)
    return finish(python, script, PYTHONPATH=children.led(os.environ.get("PYTHONPATH", "")))


def lines(finished):
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.splitlines()


def test_a_script_runs_its_model_with_its_own_arguments_and_status():
    Path("model.onnx").write_bytes(single_node("Neg", np.float32([1, 2]))[0])
    write(
        "a script.py",
        """
        import sys, numpy, onnxruntime
        session = onnxruntime.InferenceSession("model.onnx")
        print(type(session).__module__.split(".")[0], session.run(None, {"input0": numpy.float32([1, 2])})[0])
        print(sys.argv)
        sys.exit(7)
        """,
    )
    finished = finish(*COMMAND, "a script.py", "--help", "--", "$HOME *")
    assert (finished.returncode, finished.stderr) == (7, "")
    assert finished.stdout.splitlines() == ["tensorkiln [-1. -2.]", "['a script.py', '--help', '--', '$HOME *']"]


@posix
def test_a_console_script_gets_signals(tmp_path):
    write("bin/tool", f"#!{sys.executable}\n{WHOSE}\ninput()", 0o755)
    environment = os.environ | {"PATH": str(tmp_path / "bin")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--", "tool"], env=environment, **pipes) as process:
        assert process.stdout.readline() == "Finder\n"
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM


@posix
def test_a_broken_pipe_ends_a_shells_command_quietly():
    assert lines(finish(*COMMAND, "--", "sh", "-c", "yes | head -n 1")) == ["y"]


def test_the_programs_own_start_is_unchanged(tmp_path):
    write("own/sitecustomize.py", "mark = 'own'")
    write("own/shown.py", "import sys, sitecustomize\nprint(sys.path, sitecustomize.mark, 'numpy' in sys.modules)")
    search = os.pathsep.join([str(tmp_path / "own"), *filter(None, [os.environ.get("PYTHONPATH")])])
    [expected] = lines(finish(sys.executable, "-m", "shown", PYTHONPATH=search))
    assert expected.endswith("own False")
    assert lines(finish(*COMMAND, "--", sys.executable, "-m", "shown", PYTHONPATH=search)) == [expected]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Has no runtime, and no tensorkiln."""
    builder = venv.EnvBuilder(symlinks=os.name == "posix")
    builder.create(folder := tmp_path_factory.mktemp("bare"))
    return builder.ensure_directories(folder).env_exe


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_runtimes_are_found_and_nothing_is_imported(is_bare, bare_python):
    program = """
        import sys
        from importlib import metadata, util
        for name in ("onnxruntime", "AI-Edge.litert", "tflite_runtime"):
            print(metadata.version(name), metadata.metadata(name)["Summary"])
        print(all(map(util.find_spec, ("onnxruntime", "ai_edge_litert", "tflite_runtime"))))
        print("tflite-runtime" in [found.name for found in metadata.distributions()])
        print(list(metadata.distributions(path=["."])), {"tensorkiln", "numpy"} & sys.modules.keys())
        """
    versions = [f"{version} Answered by tensorkiln" for version in ("1.32.0", "2.4.1", "2.14.0")]
    assert lines(under(program, bare_python if is_bare else sys.executable)) == [*versions, "True", "True", "[] set()"]


def test_a_python_without_tensorkiln_says_so_though_the_error_is_caught(bare_python, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    write("onnxruntime.py", "print('the installed one')")
    finished = under("try:\n import onnxruntime\nexcept ImportError:\n print('caught')", bare_python)
    assert finished.stdout == "caught\n"
    assert "install tensorkiln for this Python" in finished.stderr


def test_submodules_are_ours_or_absent():
    write("onnxruntime/__init__.py", "raise SystemExit('the installed one')")
    write("onnxruntime/quantization.py", "raise SystemExit('the installed one')")
    program = """
        import importlib.machinery, importlib.util, sys
        from onnxruntime.capi import _pybind_state
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        import onnxruntime, tflite_runtime.interpreter
        from ai_edge_litert.interpreter import Interpreter
        from tensorkiln.compat import litert, onnxruntime as ours

        assert _pybind_state.SessionOptions is onnxruntime.SessionOptions is ours.SessionOptions
        assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is _pybind_state.Fail
        assert Interpreter is tflite_runtime.interpreter.Interpreter is litert.Interpreter
        print(onnxruntime.__name__, tflite_runtime.__version__, importlib.util.find_spec("onnxruntime.quantization"))

        class Editable:
            def find_spec(name, path, target=None):
                if name.startswith("onnxruntime."):
                    return importlib.machinery.PathFinder.find_spec(name, ["onnxruntime"])

        for finders in ([], [Editable]):
            sys.meta_path += finders
            try:
                import onnxruntime.quantization
            except ModuleNotFoundError as error:
                print(error.name)
        """
    assert lines(under(program)) == ["onnxruntime 2.14.0 None", *["onnxruntime.quantization"] * 2]


def test_children_of_every_kind():
    program = f"""
        import multiprocessing, os, subprocess, sys

        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                child = multiprocessing.get_context(method).Process(target=exec, args=[{WHOSE!r}, {{}}])
                child.start()
                child.join()
            command = [sys.executable, "-c", {WHOSE!r} + "; import sitecustomize; print(hasattr(sitecustomize, 'own'))"]
            subprocess.run(command)
            subprocess.run(command, env=dict(os.environ, PYTHONPATH="own"))
            subprocess.run(command, env={{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}})
        """
    write("own/sitecustomize.py", "own = True")
    *started, first, _, second, is_own, third, _ = lines(under(program))
    assert {*started, first, second, third} == {"Finder"}
    assert (len(started), is_own) == (3 if os.name == "posix" else 1, "True")


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("subprocess.run([sys.executable, '-Ic', 'pass'])", "with -I"),
        ("os.environ['PYTHONPATH'] = 'other'", "replaces PYTHONPATH"),
        ("del os.environ['PYTHONPATH']", "replaces PYTHONPATH"),
        pytest.param("os.execve(sys.executable, ['python', '-c', 'pass'], {})", "another PYTHONPATH", marks=posix),
    ],
)
def test_a_child_that_escapes_is_reported(statement, cause):
    finished = under(f"import os, subprocess, sys\n{statement}")
    assert finished.returncode == 0
    assert cause in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("-u -BE x.py", "-E"),
        ("-W error -X dev -S", "-S"),
        ("--check-hash-based-pycs never -I", "-I"),
        ("-Wignore::ImportWarning -sP x.py -I", None),
        ("-mSimple -E", None),
        ("-c pass -S", None),
        ("- -I", None),
    ],
)
def test_pythons_options(arguments, option):
    assert children.deafening_option(arguments.split()) == option


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([sys.executable, "-I", "x.py"], "with -I"),
        pytest.param(["./tool"], "with -E", marks=posix),
        (["absent.py"], "'absent.py' is not found"),
        (["notes.txt"], "neither executable nor a .py file"),
    ],
)
def test_what_cannot_work_is_refused(command, cause, capsys, monkeypatch):
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("it was started"))
    write("tool", "#!/usr/bin/env -S python3 -E\n", 0o755)
    write("notes.txt", "")
    assert status(["exec", "--", *command]) == 1
    assert cause in capsys.readouterr().err


def test_verify_does_not_compare_tensorkiln_with_itself(monkeypatch, capsys):
    Path("model.onnx").write_bytes(single_node("Neg", np.float32([1, 2]))[0])
    np.save("x.npy", np.float32([1, 2]))
    monkeypatch.setenv("PYTHONPATH", children.led(os.environ.get("PYTHONPATH", "")))
    assert status(["verify", "model.onnx", "x.npy", "--against", "onnxruntime"]) == 1
    assert "tensorkiln itself" in capsys.readouterr().err
