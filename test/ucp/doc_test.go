// Package ucp_test runs ucp on a real kernel's RDMA drivers and network interfaces.
package ucp_test
