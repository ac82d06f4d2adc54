package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
)

// httpPost posts a body over HTTP/1.1, and gets it back.
var httpPost = &workload{serve: serveHTTP, connect: connectHTTP}

func serveHTTP(s setting, l net.Listener) error {
	length := strconv.Itoa(s.size)
	bodies := sync.Pool{New: func() any { return new(make([]byte, s.size)) }}
	return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := bodies.Get().(*[]byte)
		defer bodies.Put(body)
		if _, err := io.ReadFull(r.Body, *body); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", length)
		_, _ = w.Write(*body) // the client sees a failure
	}))
}

func connectHTTP(s setting) (newCaller, error) {
	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return s.dial(ctx) },
		// With the default of two, many callers would time dials rather than requests.
		MaxIdleConnsPerHost: 256,
	}}
	return func() (caller, error) {
		reply := make([]byte, s.size)
		return func(request []byte) ([]byte, error) {
			response, err := client.Post("http://localhost/", "application/octet-stream", bytes.NewReader(request))
			if err != nil {
				return nil, err
			}
			if response.StatusCode == http.StatusOK {
				_, err = io.ReadFull(response.Body, reply)
			} else {
				err = fmt.Errorf("the server answered %s", response.Status)
			}
			return reply, errors.Join(err, response.Body.Close())
		}, nil
	}, nil
}
