# Arguments: ranks, hosts, the number of flags, the flags, the command. $link_local is true or false.
ranks=$1 hosts=$2 flags=("${@:4:$3}") command=("${@:4+$3}")

if ((hosts > 0)); then
	ip link add switch up type bridge
	for ((i = 0; i < hosts; i++)); do
		ip netns add "host$i"
		ip link add "port$i" up master switch type veth peer name eth0 netns "host$i"
		if $link_local; then
			# An interface that leads nowhere makes a dialer choose.
			ip -n "host$i" link add decoy0 up type veth peer name decoy1
			ip -n "host$i" address add "fe80::d:$((i + 1))/64" dev decoy0 nodad
			ip -n "host$i" link set eth0 addrgenmode none
			ip -n "host$i" address add "fe80::$((i + 1))/64" dev eth0 nodad
		else
			ip -n "host$i" address add "10.77.0.$((i + 1))/24" dev eth0
		fi
		ip -n "host$i" link set eth0 up
		ip -n "host$i" link set lo up
	done
	command=(bash -c 'exec ip netns exec "host$((PMI_RANK % $0))" "$@"' "$hosts" "${command[@]}")
fi
mpiexec.hydra -launcher fork -n "$ranks" "${flags[@]}" "${command[@]}"
