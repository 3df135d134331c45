# docker build -t gpu-pe .
# docker run --rm --init --gpus all -u "$(id -u)" -v "$PWD:/data" gpu-pe embed distances.csv -o out
#
# The wheels bring CUDA's libraries, so the base image needs none. For a driver older than 580,
# add --build-arg CUDA=cuda12. Without --gpus, the image runs on the CPU.
FROM python:3.14-slim

ARG CUDA=cuda13
# Compiled loops and kernels are cached under HOME, which any user must be able to write to.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility HOME=/tmp

WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY gpu_pe gpu_pe
COPY kernels kernels
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[${CUDA},cluster]"

WORKDIR /data
ENTRYPOINT ["gpu-pe"]
CMD ["--help"]
