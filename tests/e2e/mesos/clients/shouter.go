// A mesos-go framework, and with no arguments its executor, which shouts back. Both speak protobuf.
// The scheduler prints what it hears.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	mesos "github.com/mesos/mesos-go/api/v1/lib"
	"github.com/mesos/mesos-go/api/v1/lib/encoding/codecs"
	"github.com/mesos/mesos-go/api/v1/lib/executor"
	executorcalls "github.com/mesos/mesos-go/api/v1/lib/executor/calls"
	"github.com/mesos/mesos-go/api/v1/lib/executor/config"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpexec"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpsched"
	"github.com/mesos/mesos-go/api/v1/lib/resources"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler/calls"
)

// More than the master parses within a turn.
var large = bytes.Repeat([]byte("abc\n\x00"), 100_000)

func main() {
	if len(os.Args) > 1 {
		schedule(os.Args[1])
	} else {
		execute()
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func pointer[T any](value T) *T { return &value }

func client(url string, options ...httpcli.ConfigOpt) *httpcli.Client {
	do := httpcli.With(append(options, httpcli.Timeout(time.Minute))...)
	return httpcli.New(httpcli.Endpoint(url), httpcli.Codec(codecs.ByMediaType[codecs.MediaTypeProtobuf]), httpcli.Do(do))
}

func tasksFor(offer mesos.Offer) []mesos.TaskInfo {
	cpus := []mesos.Resource{resources.NewCPUs(0.2).Resource}
	shouter := &mesos.ExecutorInfo{
		ExecutorID: mesos.ExecutorID{Value: "shouter"},
		Command:    &mesos.CommandInfo{Shell: pointer(false), Value: pointer(must(os.Executable()))},
		Resources:  cpus,
	}
	tasks := []mesos.TaskInfo{
		{Name: "large", Executor: shouter, Data: large, Labels: &mesos.Labels{Labels: []mesos.Label{{Key: "größe"}}}},
		{
			Name:        "checked",
			Command:     &mesos.CommandInfo{Value: pointer("exec sleep 600")},
			HealthCheck: &mesos.HealthCheck{Type: mesos.HealthCheck_COMMAND, Command: &mesos.CommandInfo{Value: pointer("true")}, DelaySeconds: pointer(0.0)},
		},
		{Name: "refused", Command: &mesos.CommandInfo{Value: pointer("true")}, Container: &mesos.ContainerInfo{
			Type: mesos.ContainerInfo_MESOS.Enum(), LinuxInfo: &mesos.LinuxInfo{SharePIDNamespace: pointer(true)},
		}},
	}
	for at := range tasks {
		tasks[at].TaskID.Value, tasks[at].AgentID, tasks[at].Resources = tasks[at].Name, offer.AgentID, cpus
	}
	return tasks
}

func schedule(master string) {
	auth := httpcli.BasicAuth("anyone", os.Getenv("MESOS_SECRET"))
	caller := httpsched.NewCaller(client("http://"+master+"/api/v1/scheduler", auth))
	stream := must(caller.Call(context.Background(), calls.Subscribe(&mesos.FrameworkInfo{User: "anyone", Name: "go"})))
	var framework string
	send := func(call *scheduler.Call) {
		check(calls.CallNoData(context.Background(), caller, call.With(calls.Framework(framework))))
	}
	for hasLaunched, left := false, 3; left > 0; {
		var event scheduler.Event
		check(stream.Decode(&event))
		switch event.GetType() {
		case scheduler.Event_SUBSCRIBED:
			framework = event.Subscribed.FrameworkID.Value
			fmt.Println("master", event.Subscribed.MasterInfo.GetVersion())
		case scheduler.Event_OFFERS:
			if offer := event.Offers.Offers[0]; !hasLaunched {
				hasLaunched = true
				cpus, _ := resources.CPUs(offer.Resources...)
				ports, _ := resources.Ports(offer.Resources...)
				fmt.Println("offer", offer.Hostname, cpus, ports.Size(), offer.Attributes[0].Text.Value, offer.URL.GetPath())
				send(calls.Accept(calls.OfferOperations{calls.OpLaunch(tasksFor(offer)...)}.WithOffers(offer.ID)))
				send(calls.Suppress())
			}
		case scheduler.Event_UPDATE:
			status := event.Update.Status
			task, agent := status.TaskID.Value, status.AgentID.Value
			if len(status.UUID) > 0 {
				send(calls.Acknowledge(agent, task, status.UUID))
			}
			switch status.GetState() {
			case mesos.TASK_RUNNING:
				fmt.Println(task, status.GetState(), status.GetHealthy(), status.ContainerStatus.NetworkInfos[0].IPAddresses[0].GetIPAddress())
				if status.GetHealthy() {
					send(calls.Kill(task, agent))
				}
			case mesos.TASK_FINISHED:
				fmt.Println(task, status.GetState(), bytes.Equal(status.Data, bytes.ToUpper(large)), status.Labels.Labels[0].Key)
				send(calls.Message(agent, "shouter", []byte("hello")))
			default:
				fmt.Println(task, status.GetState(), status.GetMessage())
				left--
			}
		case scheduler.Event_MESSAGE:
			fmt.Println("message", string(event.Message.Data))
			send(calls.Shutdown("shouter", event.Message.AgentID.Value))
		case scheduler.Event_FAILURE:
			fmt.Println("executor", event.Failure.GetStatus())
			left--
		}
	}
	send(&scheduler.Call{Type: scheduler.Call_TEARDOWN})
}

func execute() {
	settings := must(config.FromEnv())
	sender := httpexec.NewSender(client("http://" + settings.AgentEndpoint + "/api/v1/executor").Send)
	send := func(call *executor.Call) mesos.Response {
		call.With(executorcalls.Framework(settings.FrameworkID), executorcalls.Executor(settings.ExecutorID))
		return must(sender.Send(context.Background(), executorcalls.NonStreaming(call)))
	}
	for stream := send(executorcalls.Subscribe(nil, nil)); ; {
		var event executor.Event
		if err := stream.Decode(&event); err == io.EOF {
			os.Exit(1)
		} else {
			check(err)
		}
		switch event.GetType() {
		case executor.Event_LAUNCH:
			task := event.Launch.Task
			send(executorcalls.Update(mesos.TaskStatus{
				TaskID: task.TaskID,
				State:  mesos.TASK_FINISHED.Enum(),
				Source: mesos.SOURCE_EXECUTOR.Enum(),
				UUID:   []byte("sixteen bytes..."),
				Data:   bytes.ToUpper(task.Data),
				Labels: task.Labels,
			}))
		case executor.Event_MESSAGE:
			send(executorcalls.Message(bytes.ToUpper(event.Message.Data)))
		case executor.Event_SHUTDOWN:
			return
		}
	}
}
