#!/bin/sh
# The REST flow with curl, against a running `nstar serve`: sh rest.sh SPEC
set -eu
spec=${1:?give the path of a spec}
url=${NSTAR_URL:-http://127.0.0.1:8000}

call() {
    # The header comes from stdin, so that the token does not show in the list of processes.
    echo "Authorization: Bearer ${NSTAR_TOKEN:-}" | curl --silent --show-error --fail-with-body -H @- "$@"
}

reply=$(call --data-binary "@$spec" "$url/v1/sweeps") || { echo "$reply" >&2; exit 2; }
sweep=$url/v1/sweeps/$(echo "$reply" | sed 's/^{"id":"\([^"]*\)".*/\1/')

# The stream of events ends when the sweep does.
call --no-buffer "$sweep/events" | grep --line-buffered -o '"trials":{[^}]*}'

call "$sweep/results" --output results.json
call "$sweep/trials.csv" --output trials.csv
call "$sweep/report" --output report.html
echo "Wrote results.json, trials.csv and report.html."
