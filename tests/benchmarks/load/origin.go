package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
)

const bulkBytes = 512 << 20

var block = func() []byte {
	bytes := make([]byte, 256<<10)
	for place := range bytes {
		bytes[place] = byte(place % 251)
	}
	return bytes
}()

// An MCP server with one tool, which says its argument back. A notification gets nil.
func answerMCP(message []byte) []byte {
	var request struct {
		ID     json.RawMessage
		Method string
		Params struct{ Arguments struct{ Text string } }
	}
	if json.Unmarshal(message, &request) != nil || request.ID == nil {
		return nil
	}
	answer := `"error":{"code":-32601,"message":"no such method"}`
	switch request.Method {
	case "initialize":
		answer = `"result":{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"bench","version":"1"}}`
	case "tools/list":
		answer = `"result":{"tools":[{"name":"echo","inputSchema":{"type":"object","properties":{"text":{"type":"string"}}}}]}`
	case "tools/call":
		answer = fmt.Sprintf(`"result":{"content":[{"type":"text","text":%q}]}`, "echoed "+request.Params.Arguments.Text)
	}
	return []byte(fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,%s}`+"\n", request.ID, answer))
}

func serveStdio() {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		os.Stdout.Write(answerMCP(lines.Bytes()))
	}
}

func serveHTTP(address string) {
	listener, err := net.Listen("tcp", address)
	must(err)
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	must(http.Serve(listener, http.HandlerFunc(func(out http.ResponseWriter, request *http.Request) {
		switch {
		case request.URL.Path == "/bulk":
			out.Header().Set("content-length", strconv.Itoa(bulkBytes))
			for sent := 0; sent < bulkBytes; sent += len(block) {
				if _, err := out.Write(block); err != nil {
					return
				}
			}
		case request.URL.Path != "/mcp":
			io.WriteString(out, "echoed "+request.URL.RawQuery)
		case request.Method != "POST":
			out.WriteHeader(http.StatusMethodNotAllowed)
		default:
			message, _ := io.ReadAll(request.Body)
			if answer := answerMCP(message); answer == nil {
				out.WriteHeader(http.StatusAccepted)
			} else {
				out.Header().Set("content-type", "application/json")
				out.Write(answer)
			}
		}
	})))
}
