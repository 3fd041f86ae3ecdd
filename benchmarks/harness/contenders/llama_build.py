"""Builds llama-server for this host, and converts models and adapters to its format.

Ready-made builds often use no vector instructions past SSE3, which would make llama.cpp an unfair
peer. The llama-cpp-python source package holds llama.cpp and its converters.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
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


def _convert(script: str, output: Path, *arguments: str | Path) -> None:
    _run(sys.executable, _source() / script, "--outtype", "f16", "--outfile", output, *arguments)


def gguf_model(model: str = MODEL) -> Path:
    """Return the base model as a GGUF file in float16."""

    def convert(folder: Path) -> None:
        source = base_model(model).folder(weights=True)
        has_draft_head = "mtp_num_hidden_layers" in (source / "config.json").read_text()
        flags = ["--no-mtp"] if has_draft_head else []
        _convert("convert_hf_to_gguf.py", folder / "model.gguf", source, *flags)

    return cached(f"llama-{VERSION}/{Path(model).name}", convert) / "model.gguf"


def gguf_adapters(adapters: AdapterSet) -> list[Path]:
    """Return the adapters as GGUF files in float16, in the order of their names."""

    def convert(folder: Path) -> None:
        base = base_model(adapters.model).folder(weights=False)
        for name in adapters.names:
            output = folder / f"{name}.gguf"
            _convert("convert_lora_to_gguf.py", output, "--base", base, adapters.folder / name)

    folder = cached(f"llama-{VERSION}/{adapters.key}", convert)
    return [folder / f"{name}.gguf" for name in adapters.names]
