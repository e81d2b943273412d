package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
)

// Does one piece of work, whose answer must hold the word that it is given.
type client func(word string)

type connection struct {
	net.Conn
	reader *bufio.Reader
}

func dial(address string) connection {
	socket, err := net.Dial("tcp", address)
	must(err)
	return connection{socket, bufio.NewReader(socket)}
}

func (c connection) send(method, target, host, headers, body string) *http.Response {
	if body != "" {
		headers += fmt.Sprintf("content-length: %d\r\n", len(body))
	}
	_, err := fmt.Fprintf(c, "%s %s HTTP/1.1\r\nhost: %s\r\n%s\r\n%s", method, target, host, headers, body)
	must(err)
	response, err := http.ReadResponse(c.reader, nil)
	must(err)
	return response
}

func expect(response *http.Response, status int, text string) {
	body, err := io.ReadAll(response.Body)
	must(err)
	if response.StatusCode != status || !bytes.Contains(body, []byte(text)) {
		must(fmt.Errorf("wanted %d and %q, and got %s and %q", status, text, response.Status, body))
	}
}

// A session of its own, on a connection of its own.
func caller(to *url.URL, tool, headers string) client {
	c, id := dial(to.Host), 0
	headers += "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
	post := func(rest string) *http.Response {
		return c.send("POST", to.Path, to.Host, headers, `{"jsonrpc":"2.0",`+rest+`}`)
	}
	opened := post(`"id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"load","version":"1"}}`)
	expect(opened, 200, "serverInfo")
	headers += "mcp-protocol-version: 2025-11-25\r\n"
	if session := opened.Header.Get("mcp-session-id"); session != "" {
		headers += "mcp-session-id: " + session + "\r\n"
	}
	expect(post(`"method":"notifications/initialized"`), 202, "")
	return func(word string) {
		id++
		call := fmt.Sprintf(`"id":%d,"method":"tools/call","params":{"name":%q,"arguments":{"text":%q}}`, id, tool, word)
		expect(post(call), 200, "echoed "+word)
	}
}

// Plain requests on one connection, through the proxy if there is one.
func requester(to *url.URL, proxy, headers string, isRefused bool) client {
	address, target := to.Host, to.Path
	if proxy != "" {
		address, target = proxy, to.String()
	}
	c := dial(address)
	return func(word string) {
		if response := c.send("GET", target+"?"+word, to.Host, headers, ""); isRefused {
			expect(response, 403, "refused")
		} else {
			expect(response, 200, "echoed "+word)
		}
	}
}

func tunnel(to *url.URL, proxy, headers string) connection {
	if proxy == "" {
		return dial(to.Host)
	}
	c := dial(proxy)
	if response := c.send("CONNECT", to.Host, to.Host, headers, ""); response.StatusCode != 200 {
		expect(response, 200, "")
	}
	return c
}

// A new tunnel for each request.
func tunneller(to *url.URL, proxy, headers string) client {
	return func(word string) {
		c := tunnel(to, proxy, headers)
		defer c.Close()
		expect(c.send("GET", "/?"+word, to.Host, "", ""), 200, "echoed "+word)
	}
}

// A long download through a tunnel, every byte of which is compared.
func downloader(to *url.URL, proxy, headers string) client {
	buffer := make([]byte, len(block))
	return func(string) {
		c := tunnel(to, proxy, headers)
		defer c.Close()
		body := c.send("GET", "/bulk", to.Host, "", "").Body
		for read := 0; read < bulkBytes; read += len(block) {
			if _, err := io.ReadFull(body, buffer); err != nil || !bytes.Equal(buffer, block) {
				must(fmt.Errorf("the download is wrong after %d bytes: %v", read, err))
			}
		}
	}
}
