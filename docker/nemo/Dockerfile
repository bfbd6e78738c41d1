ARG NEMO_TAG=26.06
ARG BASE_IMAGE=nvcr.io/nvidia/nemo:${NEMO_TAG}
FROM ${BASE_IMAGE}

# 1 adds flash-attn 4, for Hopper and Blackwell GPUs such as the H200 and the B300.
ARG FLASH_ATTN_4=0

COPY . /opt/laoyao
RUN python3 /opt/laoyao/docker/nemo/install.py --flash-attn-4 "${FLASH_ATTN_4}" && chmod -R a+rX /opt/laoyao

# The scripts run as the host's user, so the build fails if only root can import Megatron.
USER 65534:65534
RUN HOME=/tmp/import-check USER=nobody python3 -P -c "import laoyao.bridge.pretrain" && rm -rf /tmp/import-check /tmp/torchinductor_nobody
# hadolint ignore=DL3002
USER 0

ENV LAOYAO_IN_IMAGE=1 PYTHONUNBUFFERED=1
WORKDIR /opt/laoyao
CMD ["python3", "-m", "laoyao", "doctor"]
