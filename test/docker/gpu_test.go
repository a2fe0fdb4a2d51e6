//go:build e2e

package docker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"

	"podns/driver/proto"
	"podns/test/cluster"
	"podns/test/images"
	"podns/test/testenv"
)

// cdiSpec has the shape of what "nvidia-ctk cdi generate" writes, with a harmless
// device for a GPU. Like NVIDIA's, its hook finds the task's root through the bundle.
const cdiSpec = `{
	"cdiVersion": "0.5.0",
	"kind": "nvidia.com/gpu",
	"devices": [
		{"name": "GPU-described", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/dev/loop-control"}]}},
		{"name": "GPU-other", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia1", "hostPath": "/dev/loop-control"}]}}
	],
	"containerEdits": {
		"env": ["NVIDIA_VISIBLE_DEVICES=void"],
		"mounts": [{"hostPath": "/opt/nvidia/libcuda.so", "containerPath": "/usr/lib/libcuda.so.1", "options": ["ro", "nosuid", "nodev", "bind"]}],
		"hooks": [{"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "/opt/nvidia/hook"]}]
	}
}`

const cdiHook = `set -e
bundle=$(sed 's/.*"bundle": *"\([^"]*\)".*/\1/')
root=$(sed -n 's/.*"path": *"\([^"]*\)".*/\1/p' "$bundle/config.json")
ln -s libcuda.so.1 "${root:?}/usr/lib/libcuda.so"
`

func TestTaskGetsItsGPUsThroughCDIOrIsRefused(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{
		Plugin: `cdi_dirs = ["/opt/cdi"]`,
		Files:  map[string]string{"/opt/cdi/nvidia.json": cdiSpec, "/opt/nvidia/hook": cdiHook, "/opt/nvidia/libcuda.so.1": "driver"},
	})
	self, err := os.Executable()
	testenv.Must(t, err)
	node.StopAgent()
	node.Sh(t, fmt.Sprintf("ln -s libcuda.so.1 /opt/nvidia/libcuda.so; cp %s %s/gpus", self, cluster.PluginDir))
	node.WriteFile(t, cluster.ConfigDir+"/gpus.hcl", `plugin "gpus" {}`)
	node.StartAgent(t)
	image := images.Serve(t, node).Push(t, "app:1", images.Shell(t))
	withGPU := func(model, script string, keys ...string) *cluster.Alloc {
		main := task(image, script, keys...)
		main.HCL = fmt.Sprintf("resources {\ndevice \"nvidia/gpu/%s\" {}\n}", model)
		return run(t, node, main)
	}

	selfServing := task(image, idle)
	selfServing.HCL = `env { NVIDIA_VISIBLE_DEVICES = "GPU-described" }`
	unasked, unknown := run(t, node, selfServing), withGPU("unknown", idle)

	want := cluster.Probe{
		"ls /dev | grep nvidia": "nvidia0", "true >/dev/nvidia0": "", "cat /usr/lib/libcuda.so": "driver",
		fails("touch /usr/lib/libcuda.so.1"): "Read-only file system", "echo $NVIDIA_VISIBLE_DEVICES $NOMAD_TASK_NAME": "void main",
	}
	want.Check(t, withGPU("described", want.Script(), `runtime = "nvidia"`), "main")
	wantRefusal(t, unknown, "nvidia.com/gpu=GPU-unknown", "/opt/cdi", "nvidia-ctk cdi generate")
	wantRefusal(t, unasked, "Nomad gave it none", `device "nvidia/gpu"`)
}

var handshake = plugin.HandshakeConfig{
	ProtocolVersion:  2,
	MagicCookieKey:   "NOMAD_PLUGIN_MAGIC_COOKIE",
	MagicCookieValue: "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255",
}

// serveGPUs is what the test binary does when Nomad starts it as a plugin.
func serveGPUs() {
	plugin.Serve(&plugin.ServeConfig{HandshakeConfig: handshake, Plugins: plugin.PluginSet{"device": gpus{}}, GRPCServer: plugin.DefaultGRPCServer})
}

// gpus stands in for NVIDIA's device plugin, which also does no more for a task than
// to name its GPUs in the environment. It has one each of two models.
type gpus struct {
	plugin.NetRPCUnsupportedPlugin
	proto.UnimplementedBasePluginServer
}

func (gpus) PluginInfo(context.Context, *emptypb.Empty) (*proto.PluginInfoResponse, error) {
	const device = 3
	return &proto.PluginInfoResponse{Type: device, Name: "gpus", PluginVersion: "1.0.0", PluginApiVersions: []string{"v0.1.0"}}, nil
}

func (gpus) ConfigSchema(context.Context, *emptypb.Empty) (*proto.ConfigSchemaResponse, error) {
	return &proto.ConfigSchemaResponse{}, nil
}

func (gpus) SetConfig(context.Context, *proto.SetConfigRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, nil
}

func (gpus) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return nil, errors.ErrUnsupported
}

func (g gpus) GRPCServer(_ *plugin.GRPCBroker, server *grpc.Server) error {
	proto.RegisterBasePluginServer(server, g)
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "hashicorp.nomad.plugins.device.DevicePlugin",
		Streams: []grpc.StreamDesc{
			{StreamName: "Fingerprint", Handler: fingerprintGPUs, ServerStreams: true},
			{StreamName: "Reserve", Handler: reserveGPU},
		},
	}, nil)
	return nil
}

func fingerprintGPUs(_ any, stream grpc.ServerStream) error {
	var groups string
	for _, model := range []string{"described", "unknown"} {
		healthy := string(protowire.AppendVarint(protowire.AppendTag(nil, 2, protowire.VarintType), 1))
		groups += field(1, field(1, "nvidia")+field(2, "gpu")+field(3, model)+field(4, field(1, "GPU-"+model)+healthy))
	}
	err := send(stream, groups)
	<-stream.Context().Done()
	return err
}

func reserveGPU(_ any, stream grpc.ServerStream) error {
	var request emptypb.Empty
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	id, _ := protowire.ConsumeString(request.ProtoReflect().GetUnknown()[1:]) // after the tag of its only field
	return send(stream, field(1, field(1, field(1, "NVIDIA_VISIBLE_DEVICES")+field(2, id))))
}

// field encodes a string or a message. Two small answers are not worth generated code.
func field(number protowire.Number, value string) string {
	return string(protowire.AppendString(protowire.AppendTag(nil, number, protowire.BytesType), value))
}

func send(stream grpc.ServerStream, fields string) error {
	var message emptypb.Empty
	message.ProtoReflect().SetUnknown([]byte(fields))
	return stream.SendMsg(&message)
}
