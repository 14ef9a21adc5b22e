# Debian's PostgreSQL, started as the official image starts it.
FROM berth-base
RUN mkdir -p /etc/postgresql-common && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
    && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o Dpkg::Options::=--force-confold -o Dpkg::Options::=--force-unsafe-io postgresql-15 \
    && apt-get clean
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
COPY postgres.sh /
STOPSIGNAL SIGINT
ENTRYPOINT ["sh", "/postgres.sh"]
