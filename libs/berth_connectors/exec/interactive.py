"""The shell scripts of an interactive job, which are the same on every kind of cluster.

Its run begins with a stand-in that only waits. The command is begun by an exec, once the client is there to see its
first output. A second exec then gives the stand-in the code to exit with. They meet in a private folder.
"""

import msgspec

from berth_connectors.exec.session import Session, unattended

_WORDS = "BERTH_WORDS"
# The variables are named so that they replace none of the job's.
_FOLDER = """berth_dir=/dev/shm; [ -w $berth_dir ] || berth_dir=/tmp
berth_dir=$berth_dir/berth-interactive-$BERTH_RUN_ID
(PATH=$PATH:/usr/bin:/bin; mkdir -p -m 700 "$berth_dir") && [ -O "$berth_dir" ] || exit 126
"""
_STAND_IN = f"""{_FOLDER}PATH=$PATH:/usr/bin:/bin; pid=
nap() {{ sleep 0.2 2>/dev/null || sleep 1 || exit 127; }}
alive() {{ [ -n "$pid" ] || read -r pid <"$berth_dir/pid" || return; kill -0 "$pid" || {{ pid=gone; false; }}; }}
stop() {{ alive && kill -TERM "$pid" && kill -HUP "$pid"; while alive; do nap; done; exit 143; }}
trap 'rm -rf "$berth_dir"' EXIT
trap 'stop 2>/dev/null' TERM
while nap; do
  alive 2>/dev/null
  for file in "$berth_dir"/exit-*; do [ -O "$file" ] && exit "${{file##*-}}"; done
done"""
_BEGIN = f"""{_FOLDER}(set -C; echo $$ >"$berth_dir/pid") 2>/dev/null || {{
  echo "berth: the job's command has been begun before" >&2; exit 126; }}
while [ ${_WORDS} -gt 0 ]; do
  {_WORDS}=$(({_WORDS} - 1)); eval "set -- \\"\\$BERTH_WORD_${_WORDS}\\" \\"\\$@\\"; unset BERTH_WORD_${_WORDS}"
done
unset {_WORDS}; exec "$@"
"""
_FINISH = f'{_FOLDER}: >"$berth_dir/exit-$1"'


def with_stand_in(pod_json: bytes) -> bytes:
    """The command goes into variables, which an exec inherits, and in which $(NAME) is expanded just the same."""
    pod = msgspec.json.decode(pod_json)
    container = pod["spec"]["containers"][0]
    words = [*(container.get("command") or ()), *(container.pop("args", None) or ())]
    variables = {_WORDS: str(len(words))} | {f"BERTH_WORD_{index}": word for index, word in enumerate(words)}
    container["env"] = [*(container.get("env") or ()), *({"name": n, "value": v} for n, v in variables.items())]
    container["command"] = ["/bin/sh", "-c", _STAND_IN.replace("$", "$$"), "berth"]
    return msgspec.json.encode(pod)


def beginning(session: Session) -> Session:
    return session.running(unattended(_BEGIN).start.command)


def finishing(exit_code: int) -> Session:
    return unattended(_FINISH, str(exit_code))
