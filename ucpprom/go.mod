// This module is apart so that gouct itself does not depend on Prometheus's client.
module github.com/gouct/gouct/ucpprom

go 1.26.0

require (
	github.com/prometheus/client_golang v1.25.0
	github.com/gouct/gouct v0.0.0-20270102130220-cf064d155a9c
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/beorn7/perks v1.0.1 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/kylelemons/godebug v1.1.0 // indirect
	github.com/munnerz/goautoneg v0.0.0-20191010083416-a7dc8b61c822 // indirect
	github.com/prometheus/client_model v0.6.3 // indirect
	github.com/prometheus/common v0.72.0 // indirect
	github.com/prometheus/procfs v0.22.0 // indirect
	go.yaml.in/yaml/v3 v3.0.5 // indirect
	golang.org/x/sys v0.50.0 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

// Users of this module get the version that is required above, so it must name a real commit or tag.
replace github.com/gouct/gouct => ..
