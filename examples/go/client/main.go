// A Towline client, which has its input lines shouted. docs/any-language.md explains it.
package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "towline/v1"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// firstEvent returns the earliest event that a topic has, or else waits for one.
func firstEvent(ctx context.Context, client pb.CoordinatorServiceClient, topic string) []byte {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	request := &pb.SubscribeRequest{Topics: []string{topic}, Start: pb.Start_START_EARLIEST}
	stream, err := client.Subscribe(ctx, request)
	check(err)
	for {
		response, err := stream.Recv()
		check(err)
		if len(response.Batches) > 0 {
			return response.Batches[0].Events[0].Data
		}
	}
}

func main() {
	log.SetFlags(0)
	conn, err := grpc.Dial(os.Getenv("TOWLINE_ADDRESS"), grpc.WithInsecure())
	check(err)
	client := pb.NewCoordinatorServiceClient(conn)
	token := "Bearer " + os.Getenv("TOWLINE_TOKEN")
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", token)
	log.Printf("the first worker is in %s", firstEvent(ctx, client, "shout.ready"))

	request := &pb.MapRequest{Handler: "shout"}
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 3<<20) // The largest packet.
	for lines.Scan() {
		request.Inputs = append(request.Inputs, &pb.Packet{Data: []byte(lines.Text())})
	}
	check(lines.Err())

	stream, err := client.Map(ctx, request)
	check(err)
	status := 0
	for response, err := stream.Recv(); err != io.EOF; response, err = stream.Recv() {
		check(err)
		for _, result := range response.Results {
			if result.Failure != nil {
				log.Printf("task %d failed: %s", result.Index, result.Failure.Message)
				status = 1
			} else {
				fmt.Printf("%s\n", result.Output.GetData())
			}
		}
	}
	os.Exit(status)
}
