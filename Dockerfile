# Any Linux image with glibc whose python3 is 3.11 or newer and can make a virtual environment.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# These, and the optional secret pip-cert, stay in this stage.
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_TRUSTED_HOST
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/berth
COPY pyproject.toml README.md LICENSE ./
COPY libs libs
COPY services services
RUN --mount=type=secret,id=pip-cert \
    if [ -s /run/secrets/pip-cert ]; then export PIP_CERT=/run/secrets/pip-cert; fi \
    && /opt/pip/bin/pip wheel --quiet --no-deps --wheel-dir /wheel . \
    && /opt/pip/bin/pip --python /opt/berth/bin/python install --quiet --no-compile /wheel/*.whl
# A quarter of what is installed, and never imported: NumPy's tests and the Kubernetes library's second client.
RUN cd /opt/berth/lib/*/site-packages && rm -rf kubernetes/aio && find numpy -type d -name tests -prune -exec rm -r {} +
# A read-only root cannot cache bytecode. Unchecked, it stays valid whatever a builder does to the files' times.
RUN python3 -m compileall -q -f -j 0 --invalidation-mode unchecked-hash /opt/berth/lib

FROM ${BASE}
# Python's own images come without the standard library's bytecode.
RUN python3 -m compileall -q -j 0 -x '/(site-packages|tests?|idlelib|lib2to3|tkinter|turtledemo)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo 'berth:x:10001:10001:Berth:/var/lib/berth:/usr/sbin/nologin' >> /etc/passwd \
    && echo 'berth:x:10001:' >> /etc/group \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/berth
COPY --from=build /opt/berth /opt/berth
ENV PATH=/opt/berth/bin:$PATH BERTH_STATE_DIR=/var/lib/berth
USER 10001:10001
# Asks the port that "berth serve --health-listen 0.0.0.0:7440" opens.
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["berth", "health"]
ENTRYPOINT ["berth"]
CMD ["--help"]
