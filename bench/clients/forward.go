// A local forward on Go's x/crypto/ssh, as `ssh -L` is one. It prints a line when it is ready.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"

	"golang.org/x/crypto/ssh"
)

var (
	host    = flag.String("host", "", "the SSH server, as host:port")
	user    = flag.String("user", "", "who logs in")
	keyFile = flag.String("key", "", "the file of the private key")
	hostKey = flag.String("host-key", "", "the server's public key line")
	listen  = flag.String("listen", "", "where to accept connections")
	target  = flag.String("target", "", "where the server connects to")
	nagle   = flag.Bool("nagle", false, "leave Nagle's algorithm on towards the server")
)

var buffers = sync.Pool{New: func() any { return new([256 * 1024]byte) }}

type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func pump(to, from halfCloser) {
	buffer := buffers.Get().(*[256 * 1024]byte)
	defer buffers.Put(buffer)
	// The wrappers hide ReadFrom, which would ignore the buffer.
	if _, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, buffer[:]); err != nil {
		to.Close()
		from.Close()
		return
	}
	to.CloseWrite()
}

func serve(client *ssh.Client, local *net.TCPConn) {
	defer local.Close()
	remote, err := client.Dial("tcp", *target)
	if err != nil {
		return
	}
	defer remote.Close()
	done := make(chan struct{})
	go func() {
		pump(remote.(halfCloser), local)
		close(done)
	}()
	pump(local, remote.(halfCloser))
	<-done
}

func main() {
	flag.Parse()
	pinned, _, _, _, err := ssh.ParseAuthorizedKey([]byte(*hostKey))
	config := &ssh.ClientConfig{
		Config:            ssh.Config{Ciphers: []string{"aes128-gcm@openssh.com"}},
		User:              *user,
		Auth:              []ssh.AuthMethod{ssh.PublicKeys(must(ssh.ParsePrivateKey(must(os.ReadFile(*keyFile)))))},
		HostKeyCallback:   ssh.FixedHostKey(must(pinned, err)),
		HostKeyAlgorithms: []string{pinned.Type()},
	}
	tcp := must(net.Dial("tcp", *host)).(*net.TCPConn)
	tcp.SetNoDelay(!*nagle)
	connection, channels, requests, err := ssh.NewClientConn(tcp, *host, config)
	client := ssh.NewClient(must(connection, err), channels, requests)
	listener := must(net.Listen("tcp", *listen))
	fmt.Println("ready")
	for {
		go serve(client, must(listener.Accept()).(*net.TCPConn))
	}
}
