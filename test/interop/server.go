// An x/crypto/ssh server that forwards to loopback, and prints its port.
//
// Arguments: the host key, its certificate, the user's public key, and the bytes after which to rekey.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"

	"golang.org/x/crypto/ssh"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func publicKey(path string) ssh.PublicKey {
	key, _, _, _, err := ssh.ParseAuthorizedKey(must(os.ReadFile(path)))
	return must(key, err)
}

func forward(request ssh.NewChannel) {
	var ends struct {
		Host     string
		Port     uint32
		FromHost string
		FromPort uint32
	}
	if ssh.Unmarshal(request.ExtraData(), &ends) != nil || ends.Host != "127.0.0.1" {
		request.Reject(ssh.Prohibited, "only forwards to loopback")
		return
	}
	target := must(net.Dial("tcp", fmt.Sprintf("%s:%d", ends.Host, ends.Port))).(*net.TCPConn)
	defer target.Close()
	channel, requests, err := request.Accept()
	if err != nil {
		return
	}
	defer channel.Close()
	go ssh.DiscardRequests(requests)
	go func() {
		io.Copy(target, channel)
		target.CloseWrite()
	}()
	io.Copy(channel, target)
}

func serve(socket net.Conn, config *ssh.ServerConfig) {
	_, channels, requests, err := ssh.NewServerConn(socket, config)
	if err != nil {
		log.Print(err)
		return
	}
	go ssh.DiscardRequests(requests)
	for request := range channels {
		go forward(request)
	}
}

func main() {
	signer := must(ssh.ParsePrivateKey(must(os.ReadFile(os.Args[1]))))
	user := publicKey(os.Args[3]).Marshal()
	config := &ssh.ServerConfig{
		PublicKeyCallback: func(_ ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			if !bytes.Equal(key.Marshal(), user) {
				return nil, errors.New("another key")
			}
			return nil, nil
		},
	}
	config.RekeyThreshold = must(strconv.ParseUint(os.Args[4], 10, 64))
	config.AddHostKey(must(ssh.NewCertSigner(publicKey(os.Args[2]).(*ssh.Certificate), signer)))

	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	for {
		go serve(must(listener.Accept()), config)
	}
}
