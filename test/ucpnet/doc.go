// Package ucpnet tests package ucpnet from outside: against package net and curl, through
// proxies and NAT, between network namespaces, and in the guest.
package ucpnet
