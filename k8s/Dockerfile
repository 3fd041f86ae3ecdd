# From the repository root:
#   docker build -f k8s/Dockerfile -t example.com/lora-serve:0.1.0 .
# PyTorch's wheels bring CUDA's libraries, NCCL and Triton. The node supplies the driver.
FROM python:3.11-slim

# Triton compiles its launchers with gcc at run time, and the CPU kernels' threads need libgomp.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*

# The dependencies go first, so that a change of source does not download them again.
# `make lock` writes the file. Keep its Ray equal to rayVersion in rayservice.yaml.
COPY k8s/requirements.txt /src/
RUN pip install --no-cache-dir --no-deps -r /src/requirements.txt

COPY pyproject.toml README.md /src/
COPY kernels /src/kernels
COPY lora_serve /src/lora_serve
RUN pip install --no-cache-dir --no-deps /src && pip check

# Some clusters mount the driver here rather than on the default library path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
