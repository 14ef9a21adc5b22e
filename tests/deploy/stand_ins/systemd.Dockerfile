# A machine with Berth in /opt/berth. Its cgroup v2 is the container's own branch, whatever the host mounts.
FROM berth
USER root
RUN apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io systemd \
    && systemctl mask systemd-binfmt systemd-modules-load systemd-pstore systemd-random-seed systemd-sysctl \
        proc-sys-fs-binfmt_misc.automount fstrim.timer
ENV container=docker
HEALTHCHECK NONE
ENTRYPOINT ["sh", "-ec", "umount -R /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; exec /lib/systemd/systemd"]
