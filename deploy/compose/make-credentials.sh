# Makes the credentials that are missing, renews the certificates, and gives each volume its share.
# Arguments go to "berth certs".
set -eu
umask 077
cd /credentials

make_secret() {
  [ -s "$1" ] && return
  python3 -c 'import secrets; print(secrets.token_hex(32))' > "$1.new"
  sync "$1.new"
  mv "$1.new" "$1"
}

# A service that is starting must never see half a file.
hand_out() {
  volume=$1
  shift
  for name; do
    rm -f "$volume/$name.new"
    cp "authority/$name" "$volume/$name.new"
    chown 10001:10001 "$volume/$name.new"
    mv "$volume/$name.new" "$volume/$name"
  done
}

berth certs authority "$@" > /dev/null
make_secret authority/worker-token
make_secret authority/password
echo "*:*:berth:berth:$(cat authority/password)" > authority/pgpass

hand_out database password pgpass
hand_out scheduler ca.crt service.crt service.key public.crt public.key
hand_out console ca.crt public.crt public.key
hand_out agent ca.crt agent.crt agent.key worker-token
hand_out worker ca.crt worker-token
