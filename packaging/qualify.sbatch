#!/bin/sh
# Accepts each node, and then the fabric between them. Submit it from a shared folder that holds qualify:
#
#   sbatch --nodes 16 qualify.sbatch [options for both runs, like --profile order.toml]
#
#SBATCH --job-name qualify
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --time 45
set -u
out="$PWD/qualify-job-$SLURM_JOB_ID"
mkdir -p "$out" || exit
token=$(mktemp "$out/.token.XXXXXX") || exit
trap 'rm -f "$token"' EXIT
head -c 32 /dev/urandom > "$token"

# A node that fails must not end the others' runs.
on_each() { srun --ntasks-per-node 1 --cpu-bind none --kill-on-bad-exit=0 --no-kill --wait 0 --label ./qualify "$@"; }
on_each --out "$out/nodes" "$@"
on_each fabric --token-file "$token" --out "$out/fabric" "$@"
./qualify verify "$out"/nodes/* "$out"/fabric/*
