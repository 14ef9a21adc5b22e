// Submits a command, reports its states on standard error, prints its output, and exits as it did.
//
//	./client sh -c 'echo hello from Go'
//
// It reads BERTH_ADDRESS, BERTH_TOKEN and, for a private authority, BERTH_CA_FILE.
// docs/guide/api.md says how to build it, with Go modules or with Debian's packages.
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	berthv1 "berth-client/gen/berth/v1"
)

const (
	retries    = 60
	retryDelay = 500 * time.Millisecond
)

// Dial and WithInsecure work in every release of gRPC. Their successors are newer than Debian's.
func connect(address, caFile string) (*grpc.ClientConn, error) {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return nil, fmt.Errorf("BERTH_ADDRESS must be HOST:PORT: %w", err)
	}
	// The token never leaves this machine unencrypted.
	if caFile == "" && (host == "localhost" || net.ParseIP(host).IsLoopback()) {
		return grpc.Dial(address, grpc.WithInsecure())
	}
	tls := credentials.NewTLS(nil)
	if caFile != "" {
		if tls, err = credentials.NewClientTLSFromFile(caFile, ""); err != nil {
			return nil, fmt.Errorf("cannot use BERTH_CA_FILE: %w", err)
		}
	}
	return grpc.Dial(address, grpc.WithTransportCredentials(tls))
}

// A request id or a cursor makes each call below safe to repeat. A call that gets on reports it, and so earns new tries.
func retrying(call func(progress func()) error) error {
	for left := retries; ; left-- {
		err := call(func() { left = retries })
		if status.Code(err) != codes.Unavailable || left == 0 {
			return err
		}
		time.Sleep(retryDelay)
	}
}

func submit(ctx context.Context, berth berthv1.SubmitServiceClient, command []string) (id string, err error) {
	random := make([]byte, 16)
	if _, err := rand.Read(random); err != nil {
		return "", err
	}
	template := &berthv1.JobTemplate{Command: command, Requests: map[string]string{"cpu": "100m"}}
	request := &berthv1.SubmitJobsRequest{
		RequestId: hex.EncodeToString(random),
		Jobs:      []*berthv1.JobSpec{{Template: template}},
	}
	err = retrying(func(func()) error {
		response, err := berth.SubmitJobs(ctx, request)
		if err != nil {
			return err
		}
		for _, warning := range response.Warnings {
			fmt.Fprintln(os.Stderr, "warning:", warning)
		}
		id = response.Ids[0]
		return nil
	})
	return id, err
}

// A watch has no end of its own, so this leaves it at the job's final state.
func watch(ctx context.Context, berth berthv1.SubmitServiceClient, id string) error {
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	request := &berthv1.WatchJobsRequest{Filter: &berthv1.JobFilter{Ids: []string{id}}}
	return retrying(func(progress func()) error {
		stream, err := berth.WatchJobs(ctx, request)
		if err != nil {
			return err
		}
		for {
			response, err := stream.Recv()
			if err != nil {
				return err
			}
			progress()
			request.Cursor = response.Cursor
			for _, event := range response.Events {
				state := strings.ToLower(strings.TrimPrefix(event.State.String(), "JOB_STATE_"))
				fmt.Fprintf(os.Stderr, "job %s: %s\n", id, state)
				switch event.State {
				case berthv1.JobState_JOB_STATE_SUCCEEDED, berthv1.JobState_JOB_STATE_FAILED,
					berthv1.JobState_JOB_STATE_CANCELLED:
					return nil
				}
			}
		}
	})
}

func printLogs(ctx context.Context, berth berthv1.SubmitServiceClient, id string) error {
	request := &berthv1.ReadLogsRequest{Id: id, Follow: true}
	return retrying(func(progress func()) error {
		stream, err := berth.ReadLogs(ctx, request)
		if err != nil {
			return err
		}
		for {
			piece, err := stream.Recv()
			if err == io.EOF {
				return nil
			} else if err != nil {
				return err
			}
			progress()
			request.Cursor = piece.Cursor
			if _, err := os.Stdout.Write(piece.Data); err != nil {
				return err
			}
		}
	})
}

func exitStatus(ctx context.Context, berth berthv1.SubmitServiceClient, id string) (int, error) {
	var response *berthv1.GetJobResponse
	err := retrying(func(func()) (err error) {
		response, err = berth.GetJob(ctx, &berthv1.GetJobRequest{Id: id})
		return err
	})
	switch job := response.GetJob(); {
	case job.GetState() == berthv1.JobState_JOB_STATE_SUCCEEDED:
		return 0, nil
	case job.GetExitCode() != 0:
		return int(job.GetExitCode()), nil
	}
	return 1, err
}

func run(command []string) (int, error) {
	address, token := os.Getenv("BERTH_ADDRESS"), os.Getenv("BERTH_TOKEN")
	if len(command) == 0 {
		return 1, errors.New("name a command, as in: ./client echo hello")
	}
	if address == "" || token == "" {
		return 1, errors.New("set BERTH_ADDRESS to the mesh's HOST:PORT, and BERTH_TOKEN to your token")
	}
	connection, err := connect(address, os.Getenv("BERTH_CA_FILE"))
	if err != nil {
		return 1, err
	}
	defer connection.Close()
	berth := berthv1.NewSubmitServiceClient(connection)
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", "Bearer "+token)

	id, err := submit(ctx, berth, command)
	if err != nil {
		return 1, err
	}
	ended := make(chan error, 2)
	go func() { ended <- watch(ctx, berth, id) }()
	go func() { ended <- printLogs(ctx, berth, id) }()
	for i := 0; i < cap(ended); i++ {
		if err := <-ended; err != nil {
			return 1, err
		}
	}
	return exitStatus(ctx, berth, id)
}

func main() {
	code, err := run(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", status.Convert(err).Message())
	}
	os.Exit(code)
}
