//go:build e2e

package network

import (
	"fmt"
	"testing"

	"podns/test/cluster"
	"podns/test/images"
)

func TestDockerStyleJobNeedsNoCNIPlugins(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{NoCNI: true})
	node.Sh(t, "rm "+cluster.CNIPath+"/podns; rmdir "+cluster.CNIPath)
	image := images.Serve(t, node).Push(t, "web:1", images.Image{
		Layers: []images.Layer{images.Busybox(t), {"/www/index.html": {Content: "from the image"}}},
		Config: images.Config{Cmd: []string{"httpd", "-f", "-h", "/www"}},
	})
	alloc := node.Run(t, cluster.Group{
		HCL:   "network {\nport \"http\" { to = 80 }\n}",
		Tasks: []cluster.Task{{Name: "web", Config: fmt.Sprintf("image = %q\nports = [\"http\"]", image)}},
	}.Job())
	wantEqual(t, "the page", alloc.WaitHTTP(t, "http", "/"), "from the image")
}
