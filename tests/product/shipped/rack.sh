# Makes a rack of four nodes, n0 to n3, in network namespaces on one switch, and then runs its arguments as shell code.
# It runs in namespaces of its own, so nothing here reaches the machine's network and nothing outlives it.
set -eu
mount -t tmpfs none /run
printf '127.0.0.1 localhost\n10.9.0.100 head\n' > hosts.etc
ip link set lo up
ip link add switch up type bridge
ip address add 10.9.0.100/24 dev switch
for n in 0 1 2 3; do
  ip netns add n$n
  ip link add cable$n up master switch type veth peer name fabric0 netns n$n
  ip -n n$n address add 10.9.0.1$n/24 dev fabric0
  ip -n n$n link set fabric0 up
  ip -n n$n link set lo up
  echo "10.9.0.1$n n$n" >> hosts.etc
done
mount --bind hosts.etc /etc/hosts
hostname head

# Runs a command on a node. To mpirun it stands in for ssh.
cat > on <<'END'
#!/bin/sh
node=$1; shift
exec nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node; $*"
END
chmod +x on

start_slurm() {
  mkdir -p /run/munge /run/slurm
  mungekey --create --keyfile /run/munge/key
  munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
  export SLURM_CONF=$PWD/slurm.conf
  echo CgroupPlugin=cgroup/v1 > cgroup.conf
  cat > slurm.conf <<END
ClusterName=rack
SlurmctldHost=head(10.9.0.100)
SlurmUser=root
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=$PWD/slurm.log
SlurmdLogFile=$PWD/slurm.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
NodeName=n[0-3] CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
END
  slurmctld
  for n in 0 1 2 3; do ./on n$n slurmd; done
  timeout 60 sh -c 'until [ "$(sinfo -h -t idle -o %D)" = 4 ]; do sleep 0.3; done' || { cat slurm.log; exit 1; }
}

throttle() { ip netns exec $1 tc qdisc add dev fabric0 root tbf rate 100mbit burst 256k latency 200ms; }

# Cuts a node off from the other three, and not from the launcher.
partition() { for n in 0 1 2 3; do ip -n $1 neighbour replace 10.9.0.1$n dev fabric0 lladdr 02:00:00:00:00:01; done; }

# Kills qualify on a node once it has sent 20 MB, which is in its second round.
kill_midway() {
  sent() { ip netns exec $1 cat /sys/class/net/fabric0/statistics/tx_bytes; }
  before=$(sent $1)
  until [ $(($(sent $1) - before)) -gt 20000000 ]; do sleep 0.02; done
  for id in $(ip netns pids $1); do
    if grep -qs '^qualify' /proc/$id/comm; then kill -9 $id || true; fi
  done
}

eval "$*"
