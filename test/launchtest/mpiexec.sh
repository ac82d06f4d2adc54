# Arguments: ranks, hosts, the number of flags, the flags, the command.
ranks=$1 hosts=$2 flags=("${@:4:$3}") command=("${@:4+$3}")

if ((hosts > 0)); then
	ip link add switch up type bridge
	for ((i = 0; i < hosts; i++)); do
		ip netns add "host$i"
		ip link add "port$i" up master switch type veth peer name eth0 netns "host$i"
		ip -n "host$i" address add "10.77.0.$((i + 1))/24" dev eth0
		ip -n "host$i" link set eth0 up
		ip -n "host$i" link set lo up
	done
	command=(bash -c 'exec ip netns exec "host$((PMI_RANK % $0))" "$@"' "$hosts" "${command[@]}")
fi
mpiexec.hydra -launcher fork -n "$ranks" "${flags[@]}" "${command[@]}"
