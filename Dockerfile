# The checkout, with all that it needs to build and test. Versions come from environment.yml, through `make`.
# BASE is any Ubuntu image: .github/configs names one for each platform. CANN's entry point sources set_env.sh.
ARG BASE=ascendai/cann:8.5.0-910b-ubuntu22.04-py3.11
FROM ${BASE}

RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates curl g++ git make && \
    rm -rf /var/lib/apt/lists/*

# The lists alone come first, so that a change to the code reuses this layer.
WORKDIR /upslope
COPY Makefile environment.yml ./
COPY environments environments
COPY scripts/install-environment scripts/
ARG HF_ENDPOINT
RUN make dependencies

# A fresh checkout's lists look newer than what was installed from them, and make would install it again.
COPY . .
RUN touch .deps/*/installed
CMD ["bash"]
