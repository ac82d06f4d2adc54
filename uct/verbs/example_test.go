package verbs_test

import (
	"fmt"
	"log"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/uct/verbs"
)

// This opens the port that has an address on eth1, for traffic with DSCP 26.
// Package uct shows what to do with the domain.
func ExampleTransport() {
	transport := verbs.Transport{Hardware: verbs.Hardware{Path: ibv.PortOptions{GID: "eth1", TrafficClass: 26 << 2}}}
	domain, err := transport.Open("")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(domain.Device().Description, domain.Close())
}
