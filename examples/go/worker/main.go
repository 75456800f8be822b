// A Towline worker with the handler `shout`. docs/any-language.md explains it.
package main

import (
	"bytes"
	"context"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "towline/v1"
)

func shout(input []byte) (*pb.Packet, *pb.Failure) {
	if len(input) == 0 {
		return nil, &pb.Failure{Message: "there is nothing to shout"}
	}
	return &pb.Packet{Data: bytes.ToUpper(input)}, nil
}

// work serves one stream, and returns why it has ended.
func work(ctx context.Context, conn *grpc.ClientConn) error {
	greeting := &pb.PublishRequest{Topic: "shout.ready", Events: []*pb.Packet{{Data: []byte("Go")}}}
	if _, err := pb.NewCoordinatorServiceClient(conn).Publish(ctx, greeting); err != nil {
		return err
	}
	stream, err := pb.NewWorkerServiceClient(conn).Work(ctx)
	if err != nil {
		return err
	}
	request := &pb.WorkRequest{Hello: &pb.Hello{Handlers: []string{"shout"}, Slots: 64}}
	for {
		// io.EOF only says that the stream has ended. Recv tells why.
		if err := stream.Send(request); err != nil && err != io.EOF {
			return err
		}
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		request = &pb.WorkRequest{Goodbye: response.Drain}
		for _, batch := range response.Batches {
			for _, task := range batch.Tasks {
				outcome := &pb.Outcome{AttemptId: task.AttemptId}
				outcome.Output, outcome.Failure = shout(task.Input.GetData())
				request.Outcomes = append(request.Outcomes, outcome)
			}
		}
	}
}

func main() {
	conn, err := grpc.Dial(os.Getenv("TOWLINE_ADDRESS"), grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	token := "Bearer " + os.Getenv("TOWLINE_TOKEN")
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", token)
	for err = work(ctx, conn); status.Code(err) == codes.Unavailable; err = work(ctx, conn) {
		log.Print("trying again: ", err)
		time.Sleep(time.Second)
	}
	if err != io.EOF {
		log.Fatal(err)
	}
}
