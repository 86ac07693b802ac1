#!/bin/bash
# nginx.sh PORT HOST:PORT,...  Balance over the replicas, in the foreground, as an ordinary user.
set -euo pipefail
port=$1
IFS=, read -ra replicas <<<"$2"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
trap : TERM  # nginx gets it too, and still needs the folder

cat >"$folder/nginx.conf" <<CONF
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  $(printf '%s_temp_path .; ' client_body proxy fastcgi uwsgi scgi)
  upstream replicas {
    least_conn;
    $(printf 'server %s; ' "${replicas[@]}")
  }
  server {
    listen $port;
    location / {
      proxy_pass http://replicas;
      proxy_http_version 1.1;
      proxy_buffering off;  # or the first token would arrive with the last
    }
  }
}
CONF
PATH=$PATH:/usr/sbin nginx -p "$folder" -c nginx.conf -e stderr
