set -eu
password=$(cat "$POSTGRES_PASSWORD_FILE")
as_postgres="setpriv --reuid postgres --regid postgres --init-groups"
install -d -o postgres -g postgres -m 700 "$PGDATA"
install -d -o postgres -g postgres /run/postgresql
if [ ! -s "$PGDATA/PG_VERSION" ]; then
  echo "$password" > /tmp/password
  $as_postgres initdb --username "$POSTGRES_USER" --pwfile /tmp/password --encoding UTF8 --no-sync
  echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
  echo "CREATE DATABASE $POSTGRES_DB" | $as_postgres postgres --single postgres
fi
exec $as_postgres postgres -c listen_addresses='*'
