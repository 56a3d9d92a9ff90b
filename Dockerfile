# This file has not been built. Choose a CANN that suits the host's chip and driver, and a MindSpore that suits that CANN.
#
#   docker build -t mindone-opensora .
#   docker run -it --ipc host --network host -v "$PWD":/workspace \
#     --device /dev/davinci0 --device /dev/davinci_manager --device /dev/devmm_svm --device /dev/hisi_hdc \
#     -v /usr/local/Ascend/driver:/usr/local/Ascend/driver:ro -v /etc/ascend_install.info:/etc/ascend_install.info:ro \
#     -v /usr/local/dcmi:/usr/local/dcmi:ro mindone-opensora mindone-opensora doctor
ARG CANN_IMAGE=ascendai/cann:9.1.0-910b-ubuntu22.04-py3.11
FROM ${CANN_IMAGE}

ARG MINDSPORE_VERSION=2.10.0
ARG EXTRAS=modelscope,parquet
# Behind a firewall, pass --build-arg PIP_INDEX_URL=... to name a mirror.
ARG PIP_INDEX_URL

RUN apt-get update \
    && apt-get install -y --no-install-recommends libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/mindone-opensora
RUN pip install --no-cache-dir --constraint /opt/mindone-opensora/constraints.txt \
    "/opt/mindone-opensora[${EXTRAS}]" "mindspore==${MINDSPORE_VERSION}"
ENV PATH=/opt/mindone-opensora/scripts:${PATH}

# The base image's entry point sources CANN's set_env.sh.
WORKDIR /workspace
CMD ["bash"]
