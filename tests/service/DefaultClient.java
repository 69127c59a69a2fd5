import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublisher;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;

/** Takes pairs of a URL and a file. Posts each in three ways with Java's default client, and prints the answers. */
public class DefaultClient {
    public static void main(String[] words) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (int i = 0; i < words.length; i += 2) {
            URI url = URI.create(words[i]);
            byte[] body = Files.readAllBytes(Path.of(words[i + 1]));
            BodyPublisher whole = BodyPublishers.ofByteArray(body);
            BodyPublisher chunked = BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(body));
            HttpRequest[] requests = {
                HttpRequest.newBuilder(url).POST(whole).build(),
                HttpRequest.newBuilder(url).POST(chunked).build(),
                HttpRequest.newBuilder(url).POST(whole).expectContinue(true).build(),
            };
            for (HttpRequest request : requests) {
                System.out.print(client.send(request, BodyHandlers.ofString()).body());
            }
        }
    }
}
