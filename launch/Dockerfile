# SGLang's official image with the guard. From the repository's root:
#   docker build -f launch/Dockerfile -t sglang-guard:0.2.0 .
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}

COPY pyproject.toml README.md /tmp/guard/
COPY launch/sglang_guard.pth /tmp/guard/launch/
COPY sglang_guard /tmp/guard/sglang_guard

# pip keeps every version that the image has. The chart runs its router from this image too.
RUN export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 \
    && python3 -m pip install /tmp/guard \
    && (python3 -c "import sglang_router" || python3 -m pip install sglang-router==0.3.2) \
    && rm -r /tmp/guard
