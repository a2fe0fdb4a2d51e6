package api

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Console is the socket pair over which libcontainer hands back the master of the
// terminal that it made inside a task.
type Console struct {
	near *os.File
	Far  *os.File
}

// NewConsole makes one.
func NewConsole() (c Console, err error) {
	c.near, c.Far, err = SocketPair()
	return c, err
}

// Open returns both ends of the terminal, once the process has started. The caller is to
// keep the slave open: a process may close its own and come back through /dev/console or
// /dev/tty, and while nobody has the slave, reading the master fails.
func (c Console) Open() (master, slave *os.File, err error) {
	if master, err = c.master(); err != nil {
		return nil, nil, err
	}
	raw, err := master.SyscallConn()
	if err == nil {
		_ = raw.Control(func(fd uintptr) { slave, err = openSlave(fd) }) // the file is open
	}
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("open terminal: %w", err), master.Close())
	}
	return master, slave, nil
}

func openSlave(master uintptr) (*os.File, error) {
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, master, unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno != 0 {
		return nil, errno
	}
	return os.NewFile(fd, "terminal"), nil
}

// master is non-blocking.
func (c Console) master() (*os.File, error) {
	conn, err := net.FileConn(c.near)
	if err != nil {
		return nil, fmt.Errorf("receive terminal: %w", err)
	}
	defer conn.Close()
	_, files, err := receive(conn.(*net.UnixConn), unix.PathMax)
	if len(files) != 1 {
		return nil, errors.Join(errors.New("receive terminal: none was sent"), err)
	}
	defer files[0].Close()
	// Go polls only a descriptor that is non-blocking when it is adopted.
	fd, err := unix.FcntlInt(files[0].Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("receive terminal: %w", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("receive terminal: %w", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "terminal"), nil
}

// Close closes the sockets.
func (c Console) Close() {
	c.near.Close()
	c.Far.Close()
}

// SocketPair returns a socket for this process, and a blocking one for another.
func SocketPair() (near, far *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	if err := unix.SetNonblock(fds[0], true); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[0]), unix.Close(fds[1]))
	}
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}
