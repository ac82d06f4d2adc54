// Package tls tests ucp over TLS, and over sockets of the program's own.
package tls
