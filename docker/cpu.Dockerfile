# From the top of the checkout: docker build -f docker/cpu.Dockerfile -t hvdtape:cpu .
ARG BASE_IMAGE=debian:13.1-slim

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_CONSTRAINT=/source/docker/constraints.txt PIP_NO_CACHE_DIR=1
COPY docker/constraints.txt /source/docker/
COPY LICENSE README.md pyproject.toml setup.py /source/
COPY hvdtape /source/hvdtape
RUN pip install --no-cache-dir "/source[openmpi,examples]" && hvdtape install-horovod

FROM ${BASE_IMAGE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server python3 \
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
