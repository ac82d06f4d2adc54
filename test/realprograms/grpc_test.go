package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// streamingService adds a streaming method to the one that is timed.
type streamingService struct{ echoService }

func (streamingService) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = stream.Send(&pb.StreamingOutputCallResponse{Payload: request.Payload})
		}
		if err != nil {
			return err
		}
	}
}

func callWithEverySize(ctx context.Context, client pb.TestServiceClient) error {
	stream, err := client.FullDuplexCall(ctx)
	if err != nil {
		return err
	}
	for size := 1; size <= 1<<20; size *= 4 {
		want := &pb.Payload{Body: make([]byte, size)}
		_, _ = rand.Read(want.Body) // never fails
		unary, unaryErr := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: want})
		sendErr := stream.Send(&pb.StreamingOutputCallRequest{Payload: want})
		streamed, recvErr := stream.Recv()
		if err := errors.Join(unaryErr, sendErr, recvErr); err != nil {
			return err
		}
		if !bytes.Equal(want.Body, unary.Payload.Body) || !bytes.Equal(want.Body, streamed.Payload.Body) {
			return errors.New("a payload came back changed")
		}
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		return errors.Join(errors.New("the stream did not end"), err)
	}
	return nil
}

func TestGRPCRunsOverUCP(t *testing.T) {
	for name, config := range map[string]ucp.Config{"shm": {}, "tcp": {Transports: []uct.Transport{tcp.Transport{}}}} {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			listener, err := config.Listen("127.0.0.1:0")
			require.NoError(t, err)
			server := grpc.NewServer()
			pb.RegisterTestServiceServer(server, streamingService{})
			var serving, callers sync.WaitGroup
			serving.Go(func() { assert.NoError(t, server.Serve(listener)) })

			conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(),
				grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
					c, err := ucp.Dial(ctx, address)
					if err != nil {
						return nil, err
					}
					assert.Equal(t, name, c.Path().Transport)
					return c, nil
				}))
			require.NoError(t, err)
			for range 8 {
				callers.Go(func() { assert.NoError(t, callWithEverySize(ctx, pb.NewTestServiceClient(conn))) })
			}
			callers.Wait()
			require.NoError(t, conn.Close())
			server.GracefulStop()
			serving.Wait()
		})
	}
}
