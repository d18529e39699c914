# From the top of the checkout: docker build -f docker/gpu.Dockerfile -t hvdtape:gpu .
# CUDA's and NCCL's libraries come with TensorFlow, so no stage needs the toolkit.
ARG BASE_IMAGE=nvidia/cuda:12.9.1-base-ubuntu24.04

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_CONSTRAINT=/source/docker/constraints.txt PIP_NO_CACHE_DIR=1
COPY docker/constraints.txt /source/docker/
COPY LICENSE README.md pyproject.toml setup.py /source/
COPY hvdtape /source/hvdtape
# Horovod is there for horovodrun and elastic jobs. It carries no gradient.
RUN pip install --no-cache-dir "/source[cuda,openmpi,examples]" && hvdtape install-horovod

FROM ${BASE_IMAGE}
# NCCL looks for the InfiniBand libraries as it starts, and without them falls back on TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server python3 \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --create-home --uid 10001 --password '*' hvdtape
COPY --from=build /opt/venv /opt/venv
COPY docker/sshd_config docker/ssh_config /etc/ssh/
COPY docker/with-ssh.sh docker/worker.sh /usr/local/bin/
COPY docker/strict-ssh.sh /usr/local/bin/ssh
COPY examples /home/hvdtape/examples
ENV PATH=/opt/venv/bin:$PATH
USER 10001
WORKDIR /home/hvdtape
EXPOSE 2222
ENTRYPOINT ["with-ssh.sh"]
CMD ["hvdtape", "doctor"]
