package xdp_test

import (
	"fmt"
	"log"

	"github.com/gouct/gouct/uct/xdp"
)

// Listing the interfaces attaches nothing. Pass one's name to Open to use it.
func ExampleTransport_Devices() {
	devices, err := xdp.Transport{}.Devices()
	if err != nil {
		log.Fatal(err)
	}
	for _, device := range devices {
		if device.Unusable != nil {
			fmt.Println(device.Name, "cannot be used:", device.Unusable)
		} else {
			fmt.Println(device.Name, device.Description)
		}
	}
}
