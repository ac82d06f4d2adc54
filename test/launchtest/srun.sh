# Arguments: ranks, hosts (unused), the number of flags, the flags, the command.
ranks=$1 flags=("${@:4:$3}") command=("${@:4+$3}")

# Slurm resolves no name on a host that has only 127.0.0.1.
ip address add 10.77.0.1/32 dev lo
mkdir /run/job
head -c 128 /dev/urandom >/run/job/key
munged --force --key-file /run/job/key --socket /run/job/munge --pid-file /run/job/munge.pid \
	--log-file /run/job/munge.log --seed-file /run/job/munge.seed

export SLURM_CONF=/run/job/slurm.conf
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/job/munge
StateSaveLocation=/run/job/state
SlurmdSpoolDir=/run/job/spool
SlurmctldLogFile=/run/job/slurmctld.log
SlurmdLogFile=/run/job/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$ranks
PartitionName=all Nodes=localhost Default=YES
CONF
slurmctld
slurmd
for ((i = 0; i < 300; i++)); do
	[[ $(sinfo --noheader --format %t 2>/dev/null) == idle ]] && break
	sleep 0.1
done
if ((i == 300)); then
	cat /run/job/*.log
	exit 1
fi
srun --ntasks "$ranks" "${flags[@]}" "${command[@]}"
