package driver

import (
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"podns/driver/proto"
	"podns/sandbox/shimctl"
)

// input is what the user of an exec session sends.
type input struct {
	early  []*proto.ExecInput // taken from frames before the session began
	frames chan *proto.ExecInput
}

// receive reads a stream's frames until it ends.
func receive(stream execStream) *input {
	in := &input{frames: make(chan *proto.ExecInput)}
	go func() {
		defer close(in.frames)
		for {
			frame, err := stream.Recv()
			if err != nil {
				return
			}
			select {
			case in.frames <- frame:
			case <-stream.Context().Done():
				return
			}
		}
	}()
	return in
}

// awaitSize returns the size of the user's terminal, or zero if none comes soon. Nomad
// sends it only after the command, which may ask for it the moment that it starts.
func (in *input) awaitSize() *specs.Box {
	const patience, maxEarly = time.Second, 16
	for timeout := time.After(patience); len(in.early) < maxEarly; {
		select {
		case frame, open := <-in.frames:
			if !open {
				return &specs.Box{}
			}
			in.early = append(in.early, frame) // a size too, for shims that take it only later
			if size := frame.GetTtySize(); size != nil {
				return &specs.Box{Height: uint(uint16(size.GetHeight())), Width: uint(uint16(size.GetWidth()))}
			}
		case <-timeout:
			return &specs.Box{}
		}
	}
	return &specs.Box{}
}

// feed passes on all frames. That the process no longer listens is no error.
func (in *input) feed(session *shimctl.Session) {
	pass := func(frame *proto.ExecInput) {
		if size := frame.GetTtySize(); size != nil {
			_ = session.Resize(uint16(size.GetHeight()), uint16(size.GetWidth()))
		}
		if data := frame.GetStdin().GetData(); len(data) > 0 {
			_, _ = session.Write(data)
		}
		if frame.GetStdin().GetClose() {
			_ = session.CloseInput()
		}
	}
	for _, frame := range in.early {
		pass(frame)
	}
	for frame := range in.frames {
		pass(frame)
	}
}
