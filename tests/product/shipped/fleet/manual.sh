# Says where the commands of docs/delivery.md run, on the rack of rack.sh. Each function takes a file of commands.

# Runs them on one node, whose own tree takes the place of /sys and of the kernel's log, so that no run is a replay.
on_node() {
  nsenter --net=/run/netns/$1 unshare --uts --mount sh -ec '
    hostname $0
    mount --bind $0/root/sys /sys
    mount -t tmpfs none $0/tmp
    for device in null zero urandom; do touch $0/tmp/$device; mount --bind /dev/$device $0/tmp/$device; done
    mkdir $0/tmp/shm
    cp $0/root/dev/kmsg $0/tmp
    mount --rbind $0/tmp /dev
    LD_LIBRARY_PATH=$PWD/$0/lib exec sh -e $1' $1 $2
}

on_each_node() {
  for node in $(cat hosts); do on_node $node $1 & jobs="${jobs-} $!"; done
  worst=0
  for job in $jobs; do wait $job || worst=$?; done
  jobs=
  return $worst
}

on_one_good_node() { on_node n0 $1; }
on_each_repaired_node() { on_node n1 $1; }
on_your_own_machine() { sh -e $1; }
on_the_vendors_machine() { sh -e $1; }
