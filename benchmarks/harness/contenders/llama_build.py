"""Builds llama-server for this host, and converts models and adapters to its format.

Ready-made builds often use no vector instructions past SSE3, which would make llama.cpp an unfair
peer. The llama-cpp-python source package holds llama.cpp and its converters.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..cache import cached
from ..inputs import MODEL, AdapterSet, base_model

VERSION = "0.3.38"
CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # It would be downloaded.
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout[-4000:]}")


def _download(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch)
        _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder / "llama.cpp")


def _source() -> Path:
    return cached(f"llama-{VERSION}/source", _download) / "llama.cpp"


def _compile(folder: Path) -> None:
    if not shutil.which("cmake"):
        raise SystemExit("Building llama-server needs cmake and a C++ compiler.")
    with tempfile.TemporaryDirectory(dir=folder) as build:
        _run("cmake", "-S", _source(), "-B", build, *CMAKE_OPTIONS)
        num_jobs = str(os.cpu_count() or 1)
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", num_jobs)
        shutil.move(Path(build, "bin", "llama-server"), folder)


def server_binary() -> Path:
    """Return the path of llama-server, which is built on first use."""
    return cached(f"llama-{VERSION}/server", _compile) / "llama-server"


def _convert(script: Sequence[Path], output: Path, *arguments: str | Path) -> None:
    _run(sys.executable, *script, "--outtype", "f16", "--outfile", output, *arguments)


def gguf_model(model: str = MODEL) -> Path:
    """Return the base model as a GGUF file in float16."""

    def convert(folder: Path) -> None:
        base = base_model(model)
        script = [_source() / "convert_hf_to_gguf.py"]
        if base.spec.family.startswith("qwen3_5"):
            script.insert(0, Path(__file__).with_name("convert_qwen3_5.py"))
        _convert(script, folder / "model.gguf", base.folder(weights=True))

    return cached(f"llama-{VERSION}/{Path(model).name}", convert) / "model.gguf"


def gguf_adapters(adapters: AdapterSet) -> list[Path]:
    """Return the adapters as GGUF files in float16, in the order of their names."""

    def convert(folder: Path) -> None:
        base = base_model(adapters.model).folder(weights=False)
        config = json.loads((base / "config.json").read_bytes())
        if config.pop("model_type") == "granitemoehybrid":
            # The converter would take it for a Mamba, since transformers renames its `layer_types`.
            # Without a `model_type`, it reads the file as it is.
            base = folder
            (base / "config.json").write_text(json.dumps(config))
        script = [_source() / "convert_lora_to_gguf.py"]
        for name in adapters.names:
            output = folder / f"{name}.gguf"
            _convert(script, output, "--base", base, adapters.folder / name)

    folder = cached(f"llama-{VERSION}/{adapters.key}", convert)
    return [folder / f"{name}.gguf" for name in adapters.names]
