package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

// grpcUnary calls a method that returns its argument.
var grpcUnary = &workload{serve: serveGRPC, connect: connectGRPC}

type echoService struct {
	pb.UnimplementedTestServiceServer
}

func (echoService) UnaryCall(_ context.Context, request *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: request.Payload}, nil
}

func serveGRPC(_ setting, l net.Listener) error {
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, echoService{})
	return server.Serve(l)
}

func connectGRPC(s setting) (newCaller, error) {
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return s.dial(ctx) }))
	if err != nil {
		return nil, err
	}
	client := pb.NewTestServiceClient(conn)
	call := func(request []byte) ([]byte, error) {
		response, err := client.UnaryCall(context.Background(), &pb.SimpleRequest{Payload: &pb.Payload{Body: request}})
		return response.GetPayload().GetBody(), err
	}
	return func() (caller, error) { return call, nil }, nil
}
